"""A request to token ids, and token ids to deltas of text. Needs no torch."""
