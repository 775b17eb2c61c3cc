"""The OpenAI routes: translations of the same events that the WebSocket carries."""
