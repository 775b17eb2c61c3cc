"""One module or folder for each dialect, and what the dialects share."""
