"""Anthropic's Messages API: a translation of the same events that the WebSocket carries."""
