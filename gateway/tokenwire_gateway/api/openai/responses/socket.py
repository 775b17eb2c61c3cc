"""Responses over a WebSocket, as OpenAI's SDK speaks it."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import Field
from pydantic_core import to_json
from starlette.websockets import WebSocket

from tokenwire import limits
from tokenwire.bus.messages import Unwatched
from tokenwire.content import Image
from tokenwire.deltas import Parts
from tokenwire.errors import TokenwireError, invalid
from tokenwire.protocol import Auth, encode, parse_command
from tokenwire.request import Lenient
from tokenwire.validation import validate
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.api.answer import Json
from tokenwire_gateway.api.openai.responses.events import ResponseEvents, error_event
from tokenwire_gateway.api.openai.responses.history import EarlierResponses, Past, Turn
from tokenwire_gateway.api.openai.responses.request import VERSION_HEADER, ResponseRequest
from tokenwire_gateway.api.openai.responses.route_data import PREFIX
from tokenwire_gateway.api.sockets import Socket, SocketClosed
from tokenwire_gateway.streams.events import in_a_turn, parsed
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.streams.reply import failure_of
from tokenwire_gateway.web.errors import headers_of, status_of
from tokenwire_gateway.web.request_log import logged_command

OPEN_RESPONSES = 64  # on one socket: those that run, and those that wait in a lane
KEPT_RESPONSES = 256


class _Envelope(Lenient):
    stream_id: str | None = Field(None, max_length=256)


class _Create(ResponseRequest):
    generate: bool = True


class _Place(NamedTuple):
    lane: str | None
    size: int  # of its frame, if it had to wait: admission has not seen that yet


class _Unstored(NamedTuple):
    """A response with `store: false`, which nothing but its socket holds."""

    past: Past
    owner: str
    lane: str | None
    size: int


class _SocketEvents(ResponseEvents):
    """A response's events as the frames of its lane."""

    def __init__(self, id: str, turn: Turn, lane: str | None) -> None:
        super().__init__(id, turn.data)
        self.frames: list[str] = []
        self._lane = lane

    def send(self, event: Json) -> None:
        if event["type"] == "error" and self.failure:
            event = event | _socket_error(self.failure)
        # Clients end a turn at its error, and would take a second ending for the next turn's.
        if event["type"] != "response.failed":
            self.frames.append(_encode(event, self._lane))


class ResponseSocket(Socket):
    """Runs one socket's responses: in order within a lane, and side by side across lanes."""

    def __init__(
        self, socket: WebSocket, generations: Generations, authenticator: Authenticator
    ) -> None:
        super().__init__(socket, generations, authenticator)
        self._group = asyncio.TaskGroup()
        self._open: dict[asyncio.Task[None], _Place] = {}  # oldest first
        self._kept: dict[str, _Unstored] = {}  # by id, oldest first
        self._names_a_version = VERSION_HEADER in socket.headers

    async def serve(self) -> None:
        async with self._group:
            await super().serve()
            for task in self._open:
                task.cancel()

    async def handle(self, frame: Json) -> None:
        kind = frame.get("type")
        if kind == "response.create":
            try:
                self._enqueue(frame)
            except TokenwireError:
                with logged_command("response.create", self.caller):  # `_create` logs the others
                    raise
        elif kind == "response.steer":
            await self.send([_steering_refused(frame)])
        elif kind == "auth" and isinstance(command := parse_command(frame), Auth):
            caller = self.authenticate(command.token)
            await self.send([encode("authenticated", expires_at=caller.expires_at)])
        else:
            raise invalid(f"type: must be response.create, got {ascii(kind)[:40]}", "type")

    def error_frame(self, error: TokenwireError, frame: Json) -> str:
        return _encode(_socket_error(error), _lane_of(frame))

    def _enqueue(self, frame: Json) -> None:
        lane = validate(_Envelope, {"stream_id": frame.get("stream_id")}).stream_id
        if len(self._open) >= OPEN_RESPONSES:
            message = f"one socket may have at most {OPEN_RESPONSES} responses running or waiting"
            raise TokenwireError("rate_limited", message, retry_after=1)
        ahead = [task for task, place in self._open.items() if place.lane == lane]
        size = len(to_json(frame)) if ahead else 0
        if size + sum(place.size for place in self._open.values()) > limits.CALL_BYTES:
            message = f"at most {limits.CALL_BYTES} bytes may wait in the lanes of one socket"
            raise TokenwireError("rate_limited", message, retry_after=1)
        task = self._group.create_task(self._take_turn(frame, lane, ahead))
        self._open[task] = _Place(lane, size)
        task.add_done_callback(self._open.pop)

    async def _take_turn(
        self, frame: Json, lane: str | None, ahead: list[asyncio.Task[None]]
    ) -> None:
        if ahead:
            await asyncio.wait(ahead)
        with suppress(SocketClosed):
            try:
                await self._create(frame, lane)
            except TokenwireError as error:
                self._forget(frame.get("previous_response_id"), lane)
                # It has no number: a resume over HTTP after that would skip an event.
                await self.send([self.error_frame(error, frame)])

    async def _create(self, frame: Json, lane: str | None) -> None:
        id = PREFIX + secrets.token_hex(16)
        with logged_command("response.create", self.caller):
            caller = self.caller.acting_as(frame.get("subject"))
            call = await in_a_turn(validate, _Create, frame)
            caller = caller.for_user(call.user)
            turn = await self._start(caller, id, call)
        try:
            await self._relay(caller, id, turn, lane)
        finally:
            if not call.store:
                await self.generations.discard(caller, id)

    async def _start(self, caller: Caller, id: str, call: _Create) -> Turn:
        kept = {id: each.past for id, each in self._kept.items() if each.owner == caller.owner}
        history = EarlierResponses(self.generations, caller, kept)
        try:
            turn = await history.turn(call, call.generate, self._names_a_version)
        except TokenwireError as error:
            if (error.code, error.param) == ("not_found", "previous_response_id"):
                error.code = "previous_response_not_found"
            raise
        # A stored response outlives its socket, to be resumed over HTTP.
        unwatched: Unwatched = "run" if call.background else "pause" if call.store else "stop"
        await self.generations.start(caller, id, [turn.request], unwatched, turn.options)
        return turn

    async def _relay(self, caller: Caller, id: str, turn: Turn, lane: str | None) -> None:
        events, reply = _SocketEvents(id, turn, lane), Parts()
        # As over HTTP, a prompt that its worker refuses at once gets the error alone.
        announced = False
        try:
            with self.generations.view(caller, id) as viewer:
                async for frames in viewer:
                    async for event in parsed(frames):
                        if "error" in event and not announced:
                            raise failure_of(event, turn.data.field_names)
                        announced |= event["type"] != "accepted"
                        events.read(event)
                        reply.add(event)
                    if frames[-1].type == "done" and not turn.options.store:
                        conversation = turn.data.followed_by(turn.conversation, reply)
                        self._keep(id, Past(conversation, events.body["output"]), caller, lane)
                    if events.failure:
                        self._forget(events.body["previous_response_id"], lane)
                    if announced:
                        await self.send(events.frames)
                        events.frames.clear()
        except TokenwireError as error:
            if not turn.options.store:
                with suppress(TokenwireError):  # then the lack of a viewer ends it
                    await self.generations.abandon(caller, id, error)
            if announced:
                await self.send(events.frames)
            raise

    def _keep(self, id: str, past: Past, caller: Caller, lane: str | None) -> None:
        parts = (part for message in past.conversation for part in message.parts)
        size = len(to_json(past)) + sum(len(p.data or b"") for p in parts if isinstance(p, Image))
        total = size + sum(each.size for each in self._kept.values())
        while self._kept and (len(self._kept) == KEPT_RESPONSES or total > limits.CALL_BYTES):
            total -= self._kept.pop(next(iter(self._kept))).size
        self._kept[id] = _Unstored(past, caller.owner, lane, size)

    def _forget(self, id: object, lane: str | None) -> None:
        """A failed turn takes its parent along, unless it was a fork in another lane."""
        if isinstance(id, str) and id in self._kept and self._kept[id].lane == lane:
            del self._kept[id]


def _lane_of(frame: Json) -> str | None:
    with suppress(TokenwireError):
        return validate(_Envelope, {"stream_id": frame.get("stream_id")}).stream_id
    return None


def _encode(event: Json, lane: str | None) -> str:
    return to_json(event if lane is None else event | {"stream_id": lane}).decode()


def _socket_error(error: TokenwireError) -> Json:
    event = error_event(error)
    event["status"] = status_of(error)
    if headers := headers_of(error):
        event["error"]["headers"] = headers
    return event


class _Steer(Lenient):
    previous_response_id: str
    input: Any


def _steering_refused(frame: Json) -> str:
    """The input goes back, so that the client can send it as a turn of its own."""
    message = "a running response can't be steered; cancel it, or send the input as the next turn"
    error = {"type": "invalid_request_error", "code": "steering_not_supported", "message": message}
    steer = validate(_Steer, frame).model_dump()
    event = {"type": "response.steer.failed", "sequence_number": 0, "steer": steer, "error": error}
    return _encode(event, _lane_of(frame))
