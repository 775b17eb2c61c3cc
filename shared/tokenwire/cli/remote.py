"""Asks a gateway's HTTP routes."""

from typing import Any

from tokenwire.client.http import http_url, send
from tokenwire.client.link import socket_url
from tokenwire.errors import SetupError, TokenwireError
from tokenwire.settings import ClientSettings


def gateway_url(settings: ClientSettings) -> str:
    try:
        return http_url(socket_url(settings.url))
    except ValueError as error:
        raise SetupError(f"--url: {error}") from None


def headers(settings: ClientSettings) -> dict[str, str]:
    return {"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}


def fetch(settings: ClientSettings, path: str, body: Any = None) -> Any:
    """A GET, or a POST of `body`."""
    try:
        return send(gateway_url(settings), settings.api_key, "POST" if body else "GET", path, body)
    except TokenwireError as error:
        if error.code == "unauthorized" and not settings.api_key:
            raise TokenwireError(error.code, "set TOKENWIRE_API_KEY to a key") from None
        raise
