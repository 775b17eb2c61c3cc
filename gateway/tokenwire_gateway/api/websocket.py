"""/v1/ws: one client's commands, and the generations that it watches."""

import asyncio
import json
import logging
import secrets
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from starlette.websockets import WebSocket

from tokenwire import limits
from tokenwire.bus.log.entries import Entry
from tokenwire.bus.messages import Unwatched
from tokenwire.errors import TokenwireError, invalid
from tokenwire.logs import about
from tokenwire.protocol import (
    CLOSE_TRY_AGAIN,
    Attach,
    Auth,
    Detach,
    EndThinking,
    Generate,
    Stop,
    encode,
    parse_command,
)
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.api.sockets import Socket, SocketClosed
from tokenwire_gateway.streams.generations import Generations, RouteOptions
from tokenwire_gateway.web.request_log import logged_command

_REF_LENGTH = 256

log = logging.getLogger(__name__)


class _Watch(NamedTuple):
    relay: asyncio.Task[None]
    subject: str | None  # whose generation it is, if the command named one


class Connection(Socket):
    """Carries out one socket's commands, and relays the generations that it watches."""

    def __init__(
        self, socket: WebSocket, generations: Generations, authenticator: Authenticator
    ) -> None:
        super().__init__(socket, generations, authenticator)
        self._watches: dict[str, _Watch] = {}

    async def serve(self) -> None:
        try:
            await super().serve()
        finally:
            for id in list(self._watches):
                self._detach(id)

    async def handle(self, frame: dict[str, Any]) -> None:
        is_generate = frame.get("type") == "generate"
        with logged_command("generate", self.caller) if is_generate else nullcontext():
            await self._carry_out(frame)

    async def _carry_out(self, frame: dict[str, Any]) -> None:
        ref = _ref_of(frame)
        match parse_command(frame):
            case Auth(token=token):
                answer = encode("authenticated", expires_at=self.authenticate(token).expires_at)
                await self.send([_with_ref(answer, ref)])
            case Generate() as command:
                await self._generate(command, ref)
            case Attach() as command:
                await self._attach(command, ref)
            case EndThinking(id=id) as command:
                caller = self.caller.acting_as(self._subject_of(command))
                await self.generations.end_thinking(caller, id)
            case Stop(id=id) as command:
                await self.generations.stop(self.caller.acting_as(self._subject_of(command)), id)
            case Detach(id=id):
                self._detach(id)

    def error_frame(self, error: TokenwireError, frame: dict[str, Any]) -> str:
        id, ref = frame.get("id"), None
        with suppress(TokenwireError):  # then the ref is what was refused
            ref = _ref_of(frame)
        named = {"id": id} if isinstance(id, str) and id.isascii() and len(id) <= 64 else {}
        return _with_ref(encode("error", **error.fields(), **named), ref)

    def _subject_of(self, command: Attach | Stop) -> str | None:
        """A command about what the socket watches need not name its subject again."""
        if command.subject is None and command.id in self._watches:
            return self._watches[command.id].subject
        return command.subject

    async def _generate(self, command: Generate, ref: str | None) -> None:
        id = command.id or secrets.token_hex(12)
        self._check_can_watch(id, command.subject)
        unwatched: Unwatched = "run" if command.background else "pause"
        caller, options = self.caller.acting_as(command.subject), RouteOptions(fresh=not command.id)
        await self.generations.start(caller, id, [command], unwatched, options)
        self._follow(id, command.subject, None, ref)

    async def _attach(self, command: Attach, ref: str | None) -> None:
        id, subject = command.id, self._subject_of(command)
        self._check_can_watch(id, subject)
        progress, after = await self.generations.attach(
            self.caller.acting_as(subject), id, command.after, command.crc
        )
        self._detach(id)
        attached = encode("attached", id=id, state=progress.state, last_seq=progress.seq)
        await self.send([_with_ref(attached, ref)])
        self._follow(id, subject, after, None)

    def _check_can_watch(self, id: str, subject: str | None) -> None:
        limit = limits.GENERATIONS_PER_SOCKET
        if watch := self._watches.get(id):
            # Frames name only the id, so those of two owners could not be told apart.
            if self.caller.acting_as(watch.subject).owner != self.caller.acting_as(subject).owner:
                message = f"this socket is watching {id} of another subject; detach that first"
                raise TokenwireError("conflict", message, param="id")
        elif len(self._watches) >= limit:
            message = f"one socket may watch at most {limit} generations at a time"
            raise TokenwireError("rate_limited", message, retry_after=1)

    def _detach(self, id: str) -> None:
        if watch := self._watches.pop(id, None):
            watch.relay.cancel()

    def _follow(self, id: str, subject: str | None, after: Entry | None, ref: str | None) -> None:
        self._detach(id)
        relay = asyncio.create_task(self._relay(self.caller.acting_as(subject), id, after, ref))
        self._watches[id] = _Watch(relay, subject)

    async def _relay(self, caller: Caller, id: str, after: Entry | None, ref: str | None) -> None:
        with suppress(SocketClosed):
            try:
                with self.generations.view(caller, id, after) as viewer:
                    async for frames in viewer:
                        # Only the first frame answers the command.
                        await self.send([_with_ref(frames[0], ref), *frames[1:]] if ref else frames)
                        ref = None
            except TokenwireError as error:
                await self.close(CLOSE_TRY_AGAIN, error.message)
            except SocketClosed:
                raise
            except Exception:  # its client must not be left waiting, whatever the fault
                log.exception("the relay failed", extra=about(id))
                failure = TokenwireError("internal_error", "the gateway failed to relay this reply")
                await self.send([self.error_frame(failure, {"id": id})])
            finally:
                if id in self._watches and self._watches[id].relay is asyncio.current_task():
                    del self._watches[id]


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
