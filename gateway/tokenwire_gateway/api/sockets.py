"""What the WebSockets of all dialects share: who calls and until when, sending, and closing."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from tokenwire.bus.server.failures import carrying_on
from tokenwire.errors import TokenwireError, invalid
from tokenwire.protocol import CLOSE_UNAUTHORIZED
from tokenwire.validation import parse_object
from tokenwire_gateway.access.caller import Caller, bearer, key_removed, unauthorized
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.streams.fairness import take_turn
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.web.protocols import AUTHENTICATED, SEND_AT_ONCE
from tokenwire_gateway.web.sizes import check_size

_AUTH_SECONDS = 10
_AUTH_FRAME_LENGTH = 8192
_NO_CREDENTIAL = "send an Authorization header, or an auth frame first"
# Starlette raises RuntimeError for a send on a socket that has just closed.
_SEND_FAILURES = (WebSocketDisconnect, RuntimeError, OSError)


class SocketClosed(Exception):
    """The client has left or has stopped reading, and `serve` is ending."""


class Socket(ABC):
    """Serves one client's socket. A subclass says what its frames mean."""

    def __init__(
        self, socket: WebSocket, generations: Generations, authenticator: Authenticator
    ) -> None:
        self.generations = generations
        self._socket = socket
        self._state = socket.scope.setdefault("state", {})  # shared with `SocketProtocol`
        self._authenticator = authenticator
        self._caller: Caller | None = None
        self._expiry: asyncio.Task[None] | None = None
        self._cancel_scope = asyncio.timeout(None)  # `_hang_up` makes it expire, which ends `serve`

    @abstractmethod
    async def handle(self, frame: dict[str, Any]) -> None:
        """Carry out a command, or raise its refusal. Only `auth` can come without a caller."""

    @abstractmethod
    def error_frame(self, error: TokenwireError, frame: dict[str, Any]) -> str:
        """The answer to a refused command. `frame` is empty if there is none, or it is no JSON."""

    @property
    def caller(self) -> Caller:
        assert self._caller
        return self._caller

    async def serve(self) -> None:
        await self._socket.accept()
        try:
            with suppress(TimeoutError, SocketClosed):
                async with self._cancel_scope:
                    await self._authenticate_by_header()
                    # One command at a time, so that none overtakes another.
                    while (message := await self._socket.receive())["type"] == "websocket.receive":
                        await self._take(message.get("text"))
        finally:
            if self._expiry:
                self._expiry.cancel()

    def authenticate(self, credential: str | None) -> Caller:
        caller = self._authenticator.identify(credential)
        caller = caller.acting_as(self._socket.query_params.get("subject"))
        if self._caller and self._caller.owner != caller.owner:
            raise unauthorized("a new token must be for the same owner")
        self._caller = caller
        self._state[AUTHENTICATED] = True
        left = caller.expires_at - time.time() if caller.expires_at else None
        self._expire_in(left, "the token has expired", caller.revoked)
        return caller

    async def send(self, frames: Iterable[str]) -> None:
        send_at_once = self._state.get(SEND_AT_ONCE)
        try:
            for frame in frames:
                if not (send_at_once and send_at_once(frame)):
                    await self._socket.send({"type": "websocket.send", "text": frame})
        except _SEND_FAILURES:
            self._hang_up()
            raise SocketClosed from None

    async def close(self, code: int, reason: str) -> None:
        reason = reason.encode()[:120].decode(errors="ignore")
        with suppress(*_SEND_FAILURES):
            await self._socket.close(code, reason)
        self._hang_up()

    async def _authenticate_by_header(self) -> None:
        credential = bearer(self._socket.headers)
        if credential is None and self._authenticator.requires_keys:
            self._expire_in(_AUTH_SECONDS, _NO_CREDENTIAL, asyncio.Event())
            return
        try:
            self.authenticate(credential)
        except TokenwireError as error:
            await self._close_unauthorized(error, {})

    def _expire_in(self, seconds: float | None, reason: str, revoked: asyncio.Event) -> None:
        async def expire() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await revoked.wait()
            error = key_removed() if revoked.is_set() else unauthorized(reason)
            await self._close_unauthorized(error, {})

        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.create_task(expire())

    async def _take(self, text: str | None) -> None:
        frame: dict[str, Any] = {}
        try:
            if self._caller:  # a stranger gets one short frame
                await take_turn()
            if text is None:
                raise invalid("binary frames are not accepted; send JSON in a text frame")
            if self._caller is None and len(text) > _AUTH_FRAME_LENGTH:
                raise unauthorized(_NO_CREDENTIAL)
            frame = parse_object(text)
            if self._caller is None and frame.get("type") != "auth":
                raise unauthorized(_NO_CREDENTIAL)
            check_size(frame, len(text) if text.isascii() else len(text.encode()))
            if self._caller:
                await take_turn()
            await self.handle(frame)
        except TokenwireError as error:
            if self._caller is None or error.code == "unauthorized":
                await self._close_unauthorized(error, frame)
            else:
                await self.send([self.error_frame(error, frame)])
        except SocketClosed:
            raise
        except Exception:  # the socket's other streams go on
            with carrying_on("a socket's command"):
                raise
            failure = TokenwireError("internal_error", "the gateway failed to carry this out")
            await self.send([self.error_frame(failure, frame)])

    async def _close_unauthorized(self, error: TokenwireError, frame: dict[str, Any]) -> None:
        with suppress(SocketClosed):
            await self.send([self.error_frame(error, frame)])
        await self.close(CLOSE_UNAUTHORIZED, error.message)

    def _hang_up(self) -> None:
        with suppress(RuntimeError):  # `serve` is ending already
            self._cancel_scope.reschedule(0)
