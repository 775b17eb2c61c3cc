"""The Responses API, over HTTP and over a WebSocket."""

from tokenwire_gateway.api.openai.responses.routes import router
from tokenwire_gateway.api.openai.responses.socket import ResponseSocket

__all__ = ["ResponseSocket", "router"]
