"""Keeps one generation's frames coming, over as many connections as it takes."""

import asyncio
import inspect
import json
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from tokenwire import limits
from tokenwire.client.transcript import Transcript
from tokenwire.errors import TokenwireError
from tokenwire.protocol import CLOSE_UNAUTHORIZED, FINAL_CLOSE_CODES

_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}
_MAX_BACKOFF = 1.0
_STEADY_SECONDS = 5.0

ApiKey = str | Callable[[], str | Awaitable[str]] | None


@dataclass(frozen=True)
class Gateways:
    """Where a client connects, and as whom."""

    urls: Sequence[str]
    reconnect_timeout: float
    api_key: ApiKey = field(repr=False)

    async def key(self) -> str | None:
        if not callable(self.api_key):
            return self.api_key
        try:
            key = await asyncio.to_thread(self.api_key)
            if inspect.isawaitable(key):
                key = await key
        except OSError as error:  # worth waiting out in mid-reply, but no fault of a gateway
            message = f"the api_key function failed: {error!r}"
            raise TokenwireError("unavailable", message) from error
        if not isinstance(key, str | None):
            raise TypeError(f"api_key: the function must give a str, got {type(key).__name__}")
        return key


def refusal(url: str, status: int, body: bytes, retry_after: str | None) -> TokenwireError:
    """The error in an HTTP answer, which may be a proxy's."""
    try:
        seconds = float(retry_after) if retry_after else None
        return TokenwireError.from_fields(json.loads(body)["error"] | {"retry_after": seconds})
    except (ValueError, LookupError, TypeError):
        return TokenwireError("unavailable", f"can't reach a gateway at {url}: HTTP {status}")


def socket_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"{url!r} is not a gateway URL such as http://127.0.0.1:8000")
    path = parts.path.rstrip("/").removesuffix("/v1/ws").removesuffix("/v1")
    return f"{_SCHEMES[parts.scheme]}://{parts.netloc}{path}/v1/ws"


class Reconnector:
    """Feeds a transcript from a WebSocket, and reconnects to the next gateway when it breaks."""

    def __init__(self, gateways: Gateways, transcript: Transcript) -> None:
        self._gateways = gateways
        self._transcript = transcript
        self._socket: ClientConnection | None = None
        self._connected_once = False
        self._oversized = False
        self._urls = cycle(gateways.urls)
        self._url = next(self._urls)
        self._failures = 0
        self._failing_since = 0.0
        self._answered_at: float | None = None  # on this connection
        self._just_renewed = False

    async def advance(self) -> None:
        """Pass one frame to the transcript, or fail once and wait before the next try."""
        try:
            socket = self._socket or await self._connect()
            frame, seq = self._parse(await socket.recv()), self._transcript.seq
            self._transcript.receive(frame)
            if frame["type"] != "authenticated":
                self._answered_at = self._answered_at or time.monotonic()
                self._just_renewed = False
            if self._transcript.seq > seq:
                self._failures = 0
        except TokenwireError as error:
            await self._fail(error, self._transcript.worth_retrying(error))
        except (OSError, WebSocketException) as error:
            await self._fail(*self._explain(error))
        if self._transcript.ended:
            await self.close()

    async def stop(self) -> None:
        self._transcript.stopping = True
        if self._socket:
            with suppress(ConnectionClosed):  # the next connection sends it again
                await self._socket.send(json.dumps(self._transcript.stop_command()))

    async def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            await socket.close()

    def abandon(self) -> None:
        """Drop the connection, from any thread."""
        if self._socket:
            with suppress(RuntimeError):  # its loop has ended
                self._socket.loop.call_soon_threadsafe(self._socket.transport.abort)

    async def _connect(self) -> ClientConnection:
        key = await self._gateways.key()
        # With no bound on the queue, pings are answered however slowly tokens are read.
        socket = await connect(
            self._url,
            compression=None,
            max_size=None,
            max_queue=None,
            open_timeout=5,
            close_timeout=1,
            ping_interval=5,
            ping_timeout=10,
        )
        self._socket, self._connected_once = socket, True
        auth = [{"type": "auth", "token": key}] if key else []
        frames = [json.dumps(command) for command in auth + self._transcript.opening()]
        self._oversized = max(map(len, frames)) > limits.REQUEST_BYTES
        for frame in frames:
            with suppress(ConnectionClosed):  # what the gateway said first is still to be read
                await socket.send(frame)
        return socket

    def _parse(self, message: str | bytes) -> dict[str, Any]:
        with suppress(ValueError):
            frame = json.loads(message)
            if isinstance(frame, dict) and "type" in frame:
                return frame
        raise TokenwireError("unavailable", f"what answers at {self._url} is no gateway")

    def _explain(self, error: Exception) -> tuple[TokenwireError, bool]:
        """The error to report for a broken connection, and whether to try again first."""
        closing = error.rcvd if isinstance(error, ConnectionClosed) else None
        if self._oversized:  # a reset can overtake the close code that says so
            most = f"{limits.MESSAGE_BYTES} bytes, or {limits.REQUEST_BYTES} with its images"
            return TokenwireError("too_large", f"the request is over {most}"), False
        if closing and closing.code in FINAL_CLOSE_CODES:
            code = "unauthorized" if closing.code == CLOSE_UNAUTHORIZED else "invalid_request"
            return TokenwireError(code, closing.reason or str(error)), False
        retry = self._connected_once or self._failures + 1 < len(self._gateways.urls)
        if isinstance(error, InvalidStatus):
            answer = error.response
            wait = next(iter(answer.headers.get_all("retry-after")), None)
            failure = refusal(self._url, answer.status_code, bytes(answer.body), wait)
            return failure, retry and answer.status_code >= 500
        reason = f"can't reach a gateway at {self._url}: {str(error) or 'timed out'}"
        return TokenwireError("unavailable", reason), retry

    async def _fail(self, error: TokenwireError, retry: bool) -> None:
        await self.close()
        if error.code == "unauthorized":
            # A token that has expired in mid-reply is worth replacing, once.
            renewable = self._transcript.seq >= 0 and callable(self._gateways.api_key)
            retry, self._just_renewed = renewable and not self._just_renewed, True
        # A gateway that answers and then fails, time after time, has not recovered.
        now, patience = time.monotonic(), self._gateways.reconnect_timeout
        if self._answered_at and now - self._answered_at > min(_STEADY_SECONDS, patience):
            self._failures = 0
        self._answered_at = None
        if not self._failures:
            self._failing_since = now
        if not retry or now - self._failing_since > patience:
            self._transcript.error = self._transcript.error or error
            return
        self._url = next(self._urls)
        self._failures += 1
        backoff = min(_MAX_BACKOFF, 0.02 * 2 ** min(self._failures, 10))
        await asyncio.sleep(backoff * random.uniform(0.5, 1))
