"""uvicorn's protocols, with bounds on what a connection costs before any route sees it.

uvicorn takes a class for each. It has no setting for these bounds, so we use their attributes.
"""

import asyncio
import contextvars
import time
from abc import ABC, abstractmethod
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.protocol import OPEN

from tokenwire_gateway.streams.fairness import take_turn

HEAD_BYTES = 128 * 2**10  # of a request's line and headers, and of all that precedes a credential
AUTHENTICATED = "authenticated"  # in the state of a socket's scope, once its caller is known
SEND_AT_ONCE = "send at once"  # there too, once it is accepted
_SLICE_BYTES = 4096
_PARSE_SECONDS = 0.005


class _Paced(ABC):
    """Parses in turns: one read may hold 40,000 empty frames, or 10,000 requests."""

    transport: asyncio.Transport
    _unparsed = b""
    _catching_up: asyncio.Task[None] | None = None

    @abstractmethod
    def _parse(self, data: bytes) -> None: ...

    @abstractmethod
    def _wants_more(self) -> bool: ...

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        if not self._catching_up:
            self._parse_some()
        if self._unparsed:
            self.transport.pause_reading()
            self._catching_up = self._catching_up or asyncio.create_task(
                self._catch_up(), context=contextvars.Context()
            )

    def _parse_some(self) -> None:
        data, self._unparsed, began = self._unparsed, b"", time.perf_counter()
        for start in range(0, len(data), _SLICE_BYTES):
            if not self._is_open():
                return
            if start and time.perf_counter() - began > _PARSE_SECONDS:
                self._unparsed = data[start:]
                return
            self._parse(data[start : start + _SLICE_BYTES])

    async def _catch_up(self) -> None:
        while self._unparsed:
            await asyncio.sleep(0)
            await take_turn()
            self._parse_some()
        self._catching_up = None
        reader = self.transport.get_protocol()  # another, if what we parsed was an upgrade
        if isinstance(reader, _Paced) and reader._is_open() and reader._wants_more():
            self.transport.resume_reading()

    def _is_open(self) -> bool:
        return not self.transport.is_closing()


class HttpProtocol(_Paced, HttpToolsProtocol):
    """Refuses a head past `HEAD_BYTES`. httptools would keep one of any size."""

    _outside_body = 0  # bytes since the last of a body, or since the last request

    def _parse(self, data: bytes) -> None:
        self._outside_body += len(data)
        HttpToolsProtocol.data_received(self, data)
        if self._outside_body > HEAD_BYTES and self._is_open():
            self.send_400_response(f"a request's headers may have at most {HEAD_BYTES} bytes")

    def _wants_more(self) -> bool:
        return not self.flow.read_paused

    def _is_open(self) -> bool:
        return super()._is_open() and self.transport.get_protocol() is self  # or it was upgraded

    def on_body(self, body: bytes) -> None:
        self._outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._outside_body = 0
        super().on_message_complete()


class SocketProtocol(_Paced, WebSocketsSansIOProtocol):
    """Keeps little of what a stranger sends, and gives up on a reader that has stalled."""

    _received = 0

    def data_received(self, data: bytes) -> None:
        # Reading pauses at each whole message, so what follows an `auth` frame is never dropped.
        is_stranger = self.handshake_complete and AUTHENTICATED not in self.scope["state"]
        if not (is_stranger and self._received > HEAD_BYTES and self.queue.empty()):
            self._received += len(data)
            super().data_received(data)

    async def send(self, message: Any) -> None:
        async with asyncio.timeout(self.ping_timeout):  # uvicorn would wait for good
            await self.writable.wait()
        self.scope["state"][SEND_AT_ONCE] = self._send_at_once
        await super().send(message)

    def _send_at_once(self, text: str) -> bool:
        """False if it is for `send` to wait or to fail. This spares a token four coroutines."""
        if is_ready := self.conn.state is OPEN and self.writable.is_set() and self._is_open():
            self.conn.send_text(text.encode())
            self.transport.write(b"".join(self.conn.data_to_send()))
        return is_ready

    def _parse(self, data: bytes) -> None:
        WebSocketsSansIOProtocol.data_received(self, data)

    def _wants_more(self) -> bool:
        return not self.read_paused
