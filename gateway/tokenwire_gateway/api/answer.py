"""The HTTP answer to a call: follows its generations, and sends what a translator makes of them."""

import asyncio
import json
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Any, NamedTuple, cast

from pydantic_core import from_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenwire.bus.log.entries import Entry
from tokenwire.errors import TokenwireError, unavailable
from tokenwire.protocol import Event, Frame
from tokenwire_gateway.access.caller import Caller, key_removed
from tokenwire_gateway.access.calls import note_error
from tokenwire_gateway.api import sse
from tokenwire_gateway.streams.events import parsed
from tokenwire_gateway.streams.generations import Generations, member_ids
from tokenwire_gateway.streams.reply import ReplyReader, failure_of
from tokenwire_gateway.streams.viewer import Viewer
from tokenwire_gateway.web import errors
from tokenwire_gateway.web.bodies import json_response

KEEP_ALIVE_SECONDS = 5

Json = dict[str, Any]  # an object in a dialect's own form


class Translator(ReplyReader):
    """Turns a call's events into its dialect's answer: a stream in `unsent`, or else `body`."""

    headers: Sequence[tuple[bytes, bytes]] = sse.HEADERS
    keep_alive = sse.KEEP_ALIVE
    # Its client comes back if the connection breaks, so that is how a gateway gives a stream up.
    # It also gets its status as soon as there is a place in the queue to show.
    resumable = False

    def __init__(self, streamed: bool = True) -> None:
        super().__init__()
        self.streamed = streamed
        self.unsent: list[bytes] = []
        self.body: Json = {}

    async def take(self, index: int, frames: list[Frame]) -> None:
        """Translate frames of the call's generation at `index`, or raise its failure."""
        if len(frames) == 1 and frames[0].type == "token":  # most often, and too short for turns
            self.take_event(index, from_json(frames[0]))
            return
        async for event in parsed(frames):
            self.take_event(index, event)

    def take_event(self, index: int, event: Event) -> None:
        self.read(event)

    def whole(self) -> Json:
        """The finished answer, if it is not streamed."""
        return self.body

    def error_frame(self, error: TokenwireError) -> bytes:
        """What ends a stream that fails after its status was sent."""
        return sse.json_frame(errors.error_body(error))

    def error_response(self, error: TokenwireError) -> Response:
        """The answer to a call that fails before its status was sent."""
        return errors.error_response(error)


class HangUp(Enum):
    """What becomes of a call's generations when its answer ends early."""

    LEAVE = auto()  # they pause or run on, for a reader to come back to
    STOP = auto()
    ERASE = auto()  # as they are after a whole answer, too


class Followed(NamedTuple):
    """The generations that an answer follows."""

    caller: Caller
    id: str
    choices: int = 1
    hang_up: HangUp = HangUp.LEAVE
    after: Entry | None = None  # the last entry that the reader has


class _ClientGone(Exception):
    """The client has left."""


class _ClientStalled(Exception):
    """The client has stopped reading."""


class Answer(Response):
    """Follows the generations of one call, and answers with an SSE stream or one JSON body."""

    def __init__(
        self,
        generations: Generations,
        followed: Followed,
        translator: Translator,
        await_start: Collection[int] = (),
    ) -> None:
        """The status waits for the generations at the indices `await_start`, so it can be a 400."""
        super().__init__()
        self._generations, self._followed, self._translator = generations, followed, translator
        self._not_started = set(await_start)
        self._translating = asyncio.Lock()  # all of a call's generations share one turn
        self._sending = asyncio.Lock()
        self._status_sent = False
        self._reply_failed = False  # as opposed to this gateway
        self._idle = True  # nothing was sent in this keep-alive interval

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        caller, id, _, hang_up, _ = self._followed
        # This error stands if an unforeseen exception passes through.
        error: TokenwireError | None = unavailable("the gateway could not finish this answer")
        whole, left, stalled = None, False, False
        try:
            await self._follow(receive)
            if not self._translator.streamed:
                whole = await json_response(self._translator.whole())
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
            if error and hang_up is not HangUp.LEAVE:
                with suppress(TokenwireError):  # then the lack of a viewer ends them
                    if left:  # which is how a client asks for a stop
                        await self._generations.stop(caller, id)
                    else:
                        await self._generations.abandon(caller, id, error)
            if not (left or stalled):
                with suppress(_ClientGone, _ClientStalled):
                    await self._end(whole, error, scope, receive)
            if hang_up is HangUp.ERASE:
                await self._generations.discard(caller, id)

    @property
    def _streaming(self) -> bool:
        """The status is 200 for good, so a failure can only be told inside the stream."""
        return self._translator.streamed and (self._status_sent or not self._not_started)

    async def _follow(self, receive: Receive) -> None:
        caller, id, choices, _, after = self._followed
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
                for index, member in enumerate(member_ids(id, choices)):
                    view = self._generations.view(caller, member, after)
                    relays.append(group.create_task(self._relay(index, views.enter_context(view))))
                await asyncio.wait(relays)
                for task in background:
                    task.cancel()

    async def _relay(self, index: int, viewer: Viewer) -> None:
        async for frames in viewer:
            try:
                async with self._translating:
                    if index in self._not_started and self._has_started(frames):
                        self._not_started.remove(index)
                    await self._translator.take(index, frames)
            except TokenwireError:
                self._reply_failed = True
                raise
            if self._streaming:
                await self._write()

    def _has_started(self, frames: list[Frame]) -> bool:
        """Raises the failure of a generation that never began, while that can be the status."""
        signs = ("started", "done", "queued") if self._translator.resumable else ("started", "done")
        first = next((frame for frame in frames if frame.type in signs), None)
        if first and not self._status_sent and "error" in (event := json.loads(first)):
            raise failure_of(event, self._translator.field_names)
        return first is not None

    async def _wait_for_shutdown(self) -> None:
        await self._generations.drain_expired.wait()
        raise unavailable("the gateway is shutting down")

    async def _wait_for_revocation(self) -> None:
        await self._followed.caller.revoked.wait()
        raise key_removed()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._idle:
                self._translator.unsent.append(self._translator.keep_alive)
            await self._flush()  # it waits behind a write that is stuck, and so times that
            self._idle = True

    async def _flush(self, more: bool = True) -> None:
        try:
            async with asyncio.timeout(self._generations.settings.send_timeout):
                await self._write(more)
        except TimeoutError:
            raise _ClientStalled from None

    async def _write(self, more: bool = True) -> None:
        """It has no time limit of its own, since a timer for each token is dear."""
        try:
            async with self._sending:  # several generations write, and must not overtake
                if not self._status_sent:
                    self._status_sent = True
                    start = {"status": 200, "headers": list(self._translator.headers)}
                    await self._send({"type": "http.response.start", **start})
                body = b"".join(self._translator.unsent)
                self._translator.unsent.clear()
                if body or not more:
                    self._idle = False
                    message = {"type": "http.response.body", "body": body, "more_body": more}
                    await self._send(message)
        except OSError:
            raise _ClientGone from None

    async def _end(
        self, whole: Response | None, error: TokenwireError | None, scope: Scope, receive: Receive
    ) -> None:
        if whole:
            await whole(scope, receive, self._send)
        elif error and not self._streaming:
            await self._translator.error_response(error)(scope, receive, self._send)
        elif error and self._translator.resumable and not self._reply_failed:
            await self._flush()  # the server closes the connection of an unfinished response
        else:
            if error:
                self._translator.unsent.append(self._translator.error_frame(error))
            await self._flush(more=False)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise _ClientGone
