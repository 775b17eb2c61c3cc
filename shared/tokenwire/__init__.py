"""Tokenwire's Python client. The names exported here are the whole public API."""

from tokenwire.client.asynchronous import AsyncClient, AsyncStream
from tokenwire.client.blocking import Client, Stream
from tokenwire.client.transcript import Draft, Token
from tokenwire.errors import TokenwireError

__all__ = ["AsyncClient", "AsyncStream", "Client", "Draft", "Stream", "Token", "TokenwireError"]
