"""One client's WebSocket: its commands, and the generations that it watches."""

import asyncio
import json
import secrets
import time
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from tokenwire import limits
from tokenwire.bus.messages import Entry, Unwatched
from tokenwire.errors import TokenwireError, invalid
from tokenwire.protocol import (
    CLOSE_TRY_AGAIN,
    CLOSE_UNAUTHORIZED,
    Attach,
    Auth,
    Detach,
    Generate,
    Stop,
    encode,
    parse_command,
)
from tokenwire.validation import parse_object
from tokenwire_gateway.access.caller import Caller, bearer, unauthorized
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.streams.generations import Generations

_REF_LENGTH = 256
_AUTH_SECONDS = 10
_AUTH_FRAME_LENGTH = 8192
_NO_CREDENTIAL = "send an Authorization header, or an auth frame first"
# Starlette raises RuntimeError for a send on a socket that has just closed.
_CLOSED = (WebSocketDisconnect, RuntimeError, OSError)


class Connection:
    """Carries out one socket's commands, and relays the generations that it watches."""

    def __init__(
        self, socket: WebSocket, generations: Generations, authenticator: Authenticator
    ) -> None:
        self._socket = socket
        self._generations = generations
        self._send_timeout = generations.settings.send_timeout
        self._authenticator = authenticator
        self._caller: Caller | None = None
        self._expiry: asyncio.Task[None] | None = None
        self._relays: dict[str, asyncio.Task[None]] = {}
        self._cancel_scope = asyncio.timeout(
            None
        )  # made to expire by `_hang_up`, which ends `serve`

    async def serve(self) -> None:
        await self._socket.accept()
        try:
            with suppress(TimeoutError, *_CLOSED):
                async with self._cancel_scope:
                    await self._authenticate_by_header()
                    # One command at a time, so that none overtakes another.
                    while (message := await self._socket.receive())["type"] == "websocket.receive":
                        await self._handle(message.get("text"))
        finally:
            for relay in self._relays.values():
                relay.cancel()
            if self._expiry:
                self._expiry.cancel()

    async def _authenticate_by_header(self) -> None:
        credential = bearer(self._socket.headers)
        if credential is None and self._authenticator.requires_keys:
            self._expire_in(_AUTH_SECONDS, _NO_CREDENTIAL)
            return
        try:
            self._authenticate(credential)
        except TokenwireError as error:
            await self._close_unauthorized(error)

    def _authenticate(self, credential: str | None) -> Caller:
        caller = self._authenticator.identify(credential)
        if self._caller and self._caller.owner != caller.owner:
            raise unauthorized("a new token must be for the same owner")
        self._caller = caller
        left = caller.expires_at - time.time() if caller.expires_at else None
        self._expire_in(left, "the token has expired")
        return caller

    def _expire_in(self, seconds: float | None, reason: str) -> None:
        async def expire(delay: float) -> None:
            await asyncio.sleep(delay)
            with suppress(*_CLOSED):
                await self._close_unauthorized(unauthorized(reason))

        if self._expiry:
            self._expiry.cancel()
        self._expiry = None if seconds is None else asyncio.create_task(expire(seconds))

    async def _close_unauthorized(
        self, error: TokenwireError, id: object = None, ref: str | None = None
    ) -> None:
        try:
            await self._send_error(error, id, ref)
        finally:
            await self._close(CLOSE_UNAUTHORIZED, error.message)

    @property
    def _known_caller(self) -> Caller:
        assert self._caller
        return self._caller

    async def _handle(self, text: str | None) -> None:
        frame: dict[str, Any] = {}
        ref = None
        try:
            if text is None:
                raise invalid("binary frames are not accepted; send JSON in a text frame")
            if self._caller is None and len(text) > _AUTH_FRAME_LENGTH:
                raise unauthorized(_NO_CREDENTIAL)
            frame = parse_object(text)
            ref = _ref_of(frame)
            if self._caller is None and frame.get("type") != "auth":
                raise unauthorized(_NO_CREDENTIAL)
            match parse_command(frame):
                case Auth(token=token):
                    caller = self._authenticate(token)
                    answer = encode("authenticated", expires_at=caller.expires_at)
                    await self._send([_with_ref(answer, ref)])
                case Generate() as command:
                    await self._generate(command, ref)
                case Attach() as command:
                    await self._attach(command, ref)
                case Stop(id=id):
                    await self._generations.stop(self._known_caller, id)
                case Detach(id=id):
                    self._detach(id)
        except TokenwireError as error:
            if self._caller is None or error.code == "unauthorized":
                await self._close_unauthorized(error, frame.get("id"), ref)
            else:
                await self._send_error(error, frame.get("id"), ref)

    async def _generate(self, command: Generate, ref: str | None) -> None:
        id = command.id or secrets.token_hex(12)
        self._check_socket_limit(id)
        unwatched: Unwatched = "run" if command.background else "pause"
        if not await self._generations.start(self._known_caller, id, [command], unwatched):
            await self._generations.attach(self._known_caller, id)
        self._follow(id, None, ref)

    async def _attach(self, command: Attach, ref: str | None) -> None:
        id = command.id
        self._check_socket_limit(id)
        progress, after = await self._generations.attach(
            self._known_caller, id, command.after, command.crc
        )
        self._detach(id)
        attached = encode("attached", id=id, state=progress.state, last_seq=progress.seq)
        await self._send([_with_ref(attached, ref)])
        self._follow(id, after, None)

    def _check_socket_limit(self, id: str) -> None:
        limit = limits.GENERATIONS_PER_SOCKET
        if len(self._relays) >= limit and id not in self._relays:
            message = f"one socket may watch at most {limit} generations at a time"
            raise TokenwireError("rate_limited", message, retry_after=1)

    def _detach(self, id: str) -> None:
        if relay := self._relays.pop(id, None):
            relay.cancel()

    def _follow(self, id: str, after: Entry | None, ref: str | None) -> None:
        self._detach(id)
        self._relays[id] = asyncio.create_task(self._relay(id, after, ref))

    async def _relay(self, id: str, after: Entry | None, ref: str | None) -> None:
        try:
            with self._generations.view(self._known_caller, id, after) as viewer:
                while not viewer.finished:
                    frames = await viewer.read()
                    if ref:  # only the first frame answers the command
                        frames[0] = _with_ref(frames[0], ref)
                        ref = None
                    await self._send(frames)
            del self._relays[id]
        except TokenwireError as error:
            await self._close(CLOSE_TRY_AGAIN, error.message)
        except _CLOSED:
            self._hang_up()

    async def _send_error(self, error: TokenwireError, id: object, ref: str | None) -> None:
        about = {"id": id} if isinstance(id, str) and id.isascii() and len(id) <= 64 else {}
        await self._send([_with_ref(encode("error", **error.fields(), **about), ref)])

    async def _send(self, frames: list[str]) -> None:
        # uvicorn waits for good on a reader that has stalled.
        async with asyncio.timeout(self._send_timeout):
            for frame in frames:
                await self._socket.send({"type": "websocket.send", "text": frame})

    async def _close(self, code: int, reason: str) -> None:
        with suppress(*_CLOSED):
            await asyncio.wait_for(self._socket.close(code, reason[:120]), self._send_timeout)
        self._hang_up()

    def _hang_up(self) -> None:
        with suppress(RuntimeError):  # `serve` is ending already
            self._cancel_scope.reschedule(0)


def _ref_of(frame: dict[str, Any]) -> str | None:
    """The command's `ref`, as JSON."""
    if frame.get("ref") is None:
        return None
    with suppress(ValueError, RecursionError):
        ref = json.dumps(frame["ref"], allow_nan=False)
        if len(ref) <= _REF_LENGTH:
            return ref
    raise invalid(f"ref: must be JSON of at most {_REF_LENGTH} characters", "ref")


def _with_ref(frame: str, ref: str | None) -> str:
    return f'{frame[:-1]},"ref":{ref}}}' if ref else frame
