"""From an image's file to the tokens that stand for it, and to their features."""
