"""A job from its acceptance to its end: create, claim, watch, stop and sweep."""
