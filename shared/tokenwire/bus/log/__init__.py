"""A generation's events: how they are stored, appended, read and restored."""
