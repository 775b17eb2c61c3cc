"""The HTTP answer to a call: follows its generations, and sends what a translator makes of them."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Protocol, cast

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenwire.bus.log.entries import Entry
from tokenwire.errors import TokenwireError, unavailable
from tokenwire.protocol import Frame
from tokenwire_gateway.access.caller import Caller, key_removed
from tokenwire_gateway.access.calls import note_error
from tokenwire_gateway.api import sse
from tokenwire_gateway.streams import events
from tokenwire_gateway.streams.generations import Generations, member_ids
from tokenwire_gateway.streams.viewer import Viewer
from tokenwire_gateway.web.bodies import json_response

KEEP_ALIVE_SECONDS = 5

Event = events.Event


class Translator(Protocol):
    """Turns the events of one call into its dialect's answer."""

    streamed: bool

    @property
    def field_names(self) -> Mapping[str, str]:
        """The route's own names for fields, where the protocol's differ."""

    def add(self, index: int, event: Event) -> bytes:
        """Take an event of one generation. Returns what to stream for it, or raises a failure."""

    def body(self) -> Event:
        """The whole answer, if it is not streamed."""

    def error_frame(self, error: TokenwireError) -> bytes:
        """What ends a stream that fails after its status was sent."""

    def error_response(self, error: TokenwireError) -> Response:
        """The answer to a call that fails before its status was sent."""


def failure_of(done: Event, field_names: Mapping[str, str]) -> TokenwireError:
    """The error in a `done` event, with the field at fault named as the route names it."""
    message, param = done["error"]["message"], done["error"].get("param")
    if param in field_names:
        message = field_names[param] + message.removeprefix(param)
        param = field_names[param]
    return TokenwireError(done["error"]["code"], message, param=param)


class _ClientGone(Exception):
    """The client has left."""


class _ClientStalled(Exception):
    """The client has stopped reading."""


class Answer(Response):
    """Follows the generations of one call, and answers with an SSE stream or one JSON body."""

    def __init__(
        self,
        generations: Generations,
        caller: Caller,
        id: str,
        translator: Translator,
        count: int = 1,
        await_start: Collection[int] = (0,),
        stop_on_exit: bool = True,
        *,
        erase_on_exit: bool = False,
        headers: Mapping[str, str] | None = None,
        keep_alive: bytes = sse.KEEP_ALIVE,
        resumable: bool = False,
        after: Entry | None = None,
    ) -> None:
        """The status waits for the generations at the indices `await_start`, so it can be a 400.

        With `stop_on_exit`, an answer that ends early ends its generations. The client of a
        `resumable` stream comes back if its connection breaks, so that is how this gateway gives
        one up; it also gets its status as soon as there is a place in the queue to show.
        """
        super().__init__()
        self._generations = generations
        self._caller, self._id, self._count, self._after = caller, id, count, after
        self._translator = translator
        self._not_started = set(await_start)
        self._stop_on_exit, self._erase_on_exit = stop_on_exit, erase_on_exit
        self._keep_alive_frame, self._resumable = keep_alive, resumable
        extra = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        self._stream_headers = [*sse.HEADERS, *extra]
        self._buffer: list[bytes] = []
        self._translating = asyncio.Lock()  # all of a call's generations share one turn
        self._sending = asyncio.Lock()
        self._status_sent = False
        self._reply_failed = False  # as opposed to this gateway
        self._idle = True  # nothing was sent in this keep-alive interval

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        # This error stands if an unforeseen exception passes through.
        error: TokenwireError | None = unavailable("the gateway could not finish this answer")
        whole, left, stalled = None, False, False
        try:
            await self._follow(receive)
            if not self._translator.streamed:
                whole = await json_response(self._translator.body())
            error = None
        except* TokenwireError as failures:
            error = cast(TokenwireError, failures.exceptions[0])  # no group is nested in it
        except* _ClientStalled:
            error, stalled = unavailable("the client stopped reading its answer"), True
        except* _ClientGone:
            left = True
        finally:
            if error and not left:
                note_error(error.code)
            if error and self._stop_on_exit:
                await self._end_generations(None if left else error)
            if not (left or stalled):
                with suppress(_ClientGone, _ClientStalled):
                    await self._end(whole, error, scope, receive)
            if self._erase_on_exit:
                await self._generations.discard(self._caller, self._id)

    async def _end_generations(self, error: TokenwireError | None) -> None:
        """To hang up is how a client asks for a stop. Any other early end is a failure."""
        with suppress(TokenwireError):  # then the lack of a viewer ends them
            if error:
                await self._generations.abandon(self._caller, self._id, error)
            else:
                await self._generations.stop(self._caller, self._id)

    @property
    def _streaming(self) -> bool:
        """The status is 200 for good, so a failure can only be told inside the stream."""
        return self._translator.streamed and (self._status_sent or not self._not_started)

    async def _follow(self, receive: Receive) -> None:
        if self._streaming:
            await self._flush()
        with ExitStack() as views:
            async with asyncio.TaskGroup() as group:
                background = [
                    group.create_task(_wait_for_disconnect(receive)),
                    group.create_task(self._wait_for_shutdown()),
                    group.create_task(self._wait_for_revocation()),
                ]
                if self._translator.streamed:
                    background.append(group.create_task(self._keep_alive()))
                relays = []
                for index, id in enumerate(member_ids(self._id, self._count)):
                    view = self._generations.view(self._caller, id, self._after)
                    relays.append(group.create_task(self._relay(index, views.enter_context(view))))
                await asyncio.wait(relays)
                for task in background:
                    task.cancel()

    async def _relay(self, index: int, viewer: Viewer) -> None:
        while not viewer.finished:
            frames = await viewer.read()
            async with self._translating:
                async for event in self._events(frames):
                    self._translate(index, event)
            if self._streaming:
                await self._flush()

    def _events(self, frames: list[Frame]) -> AsyncIterator[Event]:
        return events.parsed(frames)

    def _translate(self, index: int, event: Event) -> None:
        kind = event["type"]
        try:
            if index in self._not_started and (
                kind in ("started", "done") or (kind == "queued" and self._resumable)
            ):
                if "error" in event and not self._status_sent:
                    raise failure_of(event, self._translator.field_names)
                self._not_started.discard(index)
            if piece := self._translator.add(index, event):
                self._buffer.append(piece)
        except TokenwireError:
            self._reply_failed = True
            raise

    async def _wait_for_shutdown(self) -> None:
        await self._generations.drain_expired.wait()
        raise unavailable("the gateway is shutting down")

    async def _wait_for_revocation(self) -> None:
        await self._caller.revoked.wait()
        raise key_removed()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._idle:
                self._buffer.append(self._keep_alive_frame)
                await self._flush()
            self._idle = True

    async def _flush(self, more: bool = True) -> None:
        try:
            async with asyncio.timeout(self._generations.settings.send_timeout):
                if not self._status_sent:
                    self._status_sent = True
                    start = {"status": 200, "headers": self._stream_headers}
                    await self._send({"type": "http.response.start", **start})
                async with self._sending:  # several generations write, and must not overtake
                    body = b"".join(self._buffer)
                    self._buffer.clear()
                    if body or not more:
                        self._idle = False
                        message = {"body": body, "more_body": more}
                        await self._send({"type": "http.response.body", **message})
        except TimeoutError:
            raise _ClientStalled from None
        except OSError:
            raise _ClientGone from None

    async def _end(
        self, whole: Response | None, error: TokenwireError | None, scope: Scope, receive: Receive
    ) -> None:
        if whole:
            await whole(scope, receive, self._send)
        elif error and not self._streaming:
            await self._translator.error_response(error)(scope, receive, self._send)
        elif error and self._resumable and not self._reply_failed:
            await self._flush()  # the server closes the connection of an unfinished response
        else:
            if error:
                self._buffer.append(self._translator.error_frame(error))
            await self._flush(more=False)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise _ClientGone
