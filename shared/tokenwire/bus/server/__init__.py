"""Reaching Redis: connections, the primary, its failures, and running scripts on it."""
