"""Asks a gateway's HTTP routes."""

import json
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tokenwire.client.link import socket_url
from tokenwire.errors import SetupError, TokenwireError
from tokenwire.settings import ClientSettings


def gateway_url(settings: ClientSettings) -> str:
    try:
        return "http" + socket_url(settings.url).removeprefix("ws").removesuffix("/v1/ws")
    except ValueError as error:
        raise SetupError(f"--url: {error}") from None


def headers(settings: ClientSettings) -> dict[str, str]:
    return {"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}


def fetch(settings: ClientSettings, path: str) -> Any:
    url = gateway_url(settings)
    try:
        try:
            with urlopen(Request(url + path, headers=headers(settings)), timeout=10) as response:
                return json.load(response)
        except HTTPError as refusal:
            error = json.load(refusal)["error"]
            keyless = error["code"] == "unauthorized" and not settings.api_key
            message = "set TOKENWIRE_API_KEY to a key" if keyless else error["message"]
            raise TokenwireError(error["code"], message) from None
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise TokenwireError("unavailable", f"can't reach a gateway at {url}: {reason}") from None
    except (HTTPException, ValueError, LookupError, TypeError):
        raise TokenwireError("unavailable", f"what answers at {url} is no gateway") from None
