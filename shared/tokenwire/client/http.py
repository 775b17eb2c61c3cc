"""Calls a gateway's HTTP routes, with nothing but the standard library."""

import asyncio
import json
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from tokenwire.client.link import Gateways, refusal
from tokenwire.errors import TokenwireError

_TIMEOUT = 20
# These answer only when all their work is done.
_LONG_ROUTES, _LONG_TIMEOUT = ("/v1/embeddings", "/v1/rerank", "/v1/admin/generations/stop"), 3600


async def call(gateways: Gateways, method: str, path: str, body: Any = None, **query: Any) -> Any:
    """The answer of the first gateway that can give one. Each is asked once."""
    key = await gateways.key()
    if given := {name: value for name, value in query.items() if value is not None}:
        path += "?" + urlencode(given)
    *first, last = gateways.urls
    for url in first:
        try:
            return await asyncio.to_thread(send, http_url(url), key, method, path, body)
        except TokenwireError as error:
            if error.code != "unavailable":
                raise
    return await asyncio.to_thread(send, http_url(last), key, method, path, body)


def http_url(socket_url: str) -> str:
    return "http" + socket_url.removeprefix("ws").removesuffix("/v1/ws")


def send(url: str, key: str | None, method: str, path: str, body: Any = None) -> Any:
    """One call to the gateway at `url`. Whatever goes wrong is a `TokenwireError`."""
    data = None if body is None else json.dumps(body).encode()
    request = Request(url + path, data, {"Content-Type": "application/json"}, method=method)
    timeout = _LONG_TIMEOUT if path.startswith(_LONG_ROUTES) else _TIMEOUT
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
    try:
        try:
            with urlopen(request, timeout=timeout) as response:
                return json.load(response)
        except HTTPError as answer:
            raise refusal(url, answer.code, answer.read(), answer.headers["retry-after"]) from None
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise TokenwireError("unavailable", f"can't reach a gateway at {url}: {reason}") from None
    except (HTTPException, json.JSONDecodeError, UnicodeDecodeError):
        raise TokenwireError("unavailable", f"what answers at {url} is no gateway") from None
