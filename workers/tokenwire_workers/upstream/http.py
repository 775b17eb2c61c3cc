"""JSON and server-sent events over HTTP, with each failure sorted by whose fault it is."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from tokenwire.errors import TokenwireError, invalid

_LONGEST_LINE = 2**25  # vLLM's first event repeats the prompt's ids
_CONNECT_SECONDS = 5
_LARGE_ANSWER = 2**16  # bytes


class EngineFailure(Exception):
    """The server failed, or could not be reached. The message completes "The server …"."""


class ContextFull(EngineFailure):
    """The server's calls share one context, and together they have outgrown it."""


class Http:
    """Calls one server. Leaving a call closes its connection, which is what aborts it there."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url
        self._reader = ThreadPoolExecutor(1, "answers")
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"

    async def json(
        self,
        path: str,
        body: dict[str, Any] | None = None,
        read: Callable[[Any], Any] = lambda answer: answer,
    ) -> Any:
        """A GET, or with a `body` a POST. A large answer is `read` beside the other calls."""
        async with self._request(path, body) as response:
            text = await response.read() or b"null"
            if len(text) < _LARGE_ANSWER:
                return read(json.loads(text))
            # The parser lets go of the GIL only where it calls Python.
            work = self._reader.submit(lambda: read(json.loads(text, object_hook=lambda o: o)))
            return await asyncio.wrap_future(work)

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any]:
        async with self._request(path, body) as response:
            # aiohttp's own reading by lines costs more than all else that is done with a token.
            unread = bytearray()
            while data := await response.content.readany():
                unread += data
                if len(unread) > _LONGEST_LINE:
                    raise EngineFailure(f"answers {path} with a line of over {_LONGEST_LINE} bytes")
                if b"\n" in data:
                    *lines, unread = unread.split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            event = from_json(line.removeprefix(b"data: "))
                            if error := event.get("error"):
                                raise _failure(error.get("code"), path, error["message"])
                            yield event

    @asynccontextmanager
    async def _request(
        self, path: str, body: dict[str, Any] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with aiohttp.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=None if body is None else to_json(body),
                headers=self._headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            ) as response:
                if response.status != 200:
                    raise _failure(response.status, path, await _message(response))
                yield response
        except (aiohttp.ConnectionTimeoutError, aiohttp.ClientConnectorError) as error:
            raise self._unreachable(error) from None
        except aiohttp.ClientError as error:
            raise EngineFailure(f"broke off its answer ({type(error).__name__})") from None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise EngineFailure(f"answers {path} with something other than JSON") from None

    def _unreachable(self, error: aiohttp.ClientError) -> EngineFailure:
        cause = getattr(error, "os_error", f"no connection within {_CONNECT_SECONDS} s")
        # A server without TLS ignores the handshake, or answers it in plain text.
        no_tls = isinstance(error, aiohttp.ConnectionTimeoutError | aiohttp.ClientConnectorSSLError)
        if no_tls and self.url.startswith("https"):
            cause = f"{cause}; if it serves plain HTTP, write http://"
        return EngineFailure(f"can't be reached: {cause}")


async def _message(response: aiohttp.ClientResponse) -> str:
    try:
        return str(json.loads(await response.read())["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.reason or ""


def _failure(status: object, path: str, message: str) -> EngineFailure | TokenwireError:
    if status == 400:
        return invalid(f"the upstream engine refused the request: {message[:300]}")
    if status in (401, 403):
        return EngineFailure("refuses the key; set TOKENWIRE_UPSTREAM_API_KEY to the one it takes")
    return EngineFailure(f"answers {path} with {status}: {message[:300]}")
