"""The HTTP answer to a call: follows its generations, and sends what a translator makes of them."""

import asyncio
import json
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any, ClassVar, Protocol, cast

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenwire.errors import TokenwireError, unavailable
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.api import sse
from tokenwire_gateway.streams.generations import Generations, member_ids
from tokenwire_gateway.streams.viewer import Viewer

KEEP_ALIVE_SECONDS = 5

Event = dict[str, Any]


class Translator(Protocol):
    """Turns the events of one call into its dialect's answer."""

    streamed: bool
    field_names: ClassVar[dict[str, str]]  # the route's own, where the protocol's differ

    def add(self, index: int, event: Event) -> bytes:
        """Take an event of one generation. Returns what to stream for it, or raises a failure."""

    def body(self) -> Event:
        """The whole answer, if it is not streamed."""

    def error_frame(self, error: TokenwireError) -> bytes:
        """What ends a stream that fails after its status was sent."""

    def error_response(self, error: TokenwireError) -> Response:
        """The answer to a call that fails before its status was sent."""


def failure_of(done: Event, field_names: dict[str, str]) -> TokenwireError:
    """The error in a `done` event, with the field at fault named as the route names it."""
    message, param = done["error"]["message"], done["error"].get("param")
    if param in field_names:
        message = field_names[param] + message.removeprefix(param)
        param = field_names[param]
    return TokenwireError(done["error"]["code"], message, param=param)


class _ClientGone(Exception):
    """The client has left, or has stopped reading."""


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
    ) -> None:
        """The status waits for the generations at the indices `await_start`, so it can be a 400.

        With `stop_on_exit`, an answer that ends early stops its generations.
        """
        super().__init__()
        self._generations = generations
        self._caller, self._id, self._count = caller, id, count
        self._translator = translator
        self._not_started = set(await_start)
        self._stop_on_exit = stop_on_exit
        self._buffer: list[bytes] = []
        self._sending = asyncio.Lock()
        self._status_sent = False
        self._idle = True  # nothing was sent in this keep-alive interval

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        # This error stands if the client leaves, or if an unforeseen exception passes through.
        error: TokenwireError | None = unavailable("the gateway could not finish this answer")
        try:
            await self._follow(receive)
            if not self._translator.streamed:
                self.body = to_json(self._translator.body())
            error = None
        except* TokenwireError as failures:
            error = cast(TokenwireError, failures.exceptions[0])  # no group is nested in it
        except* _ClientGone:
            self._send = _discard
        finally:
            if error and self._stop_on_exit:
                with suppress(TokenwireError):  # then the lack of a viewer stops it
                    await self._generations.stop(self._caller, self._id)
            with suppress(_ClientGone):
                await self._end(error, scope, receive)

    @property
    def _streaming(self) -> bool:
        """The status is 200 for good, so a failure can only be told inside the stream."""
        return self._translator.streamed and (self._status_sent or not self._not_started)

    async def _follow(self, receive: Receive) -> None:
        with ExitStack() as views:
            async with asyncio.TaskGroup() as group:
                background = [
                    group.create_task(_wait_for_disconnect(receive)),
                    group.create_task(self._wait_for_shutdown()),
                ]
                if self._translator.streamed:
                    background.append(group.create_task(self._keep_alive()))
                relays = []
                for index, id in enumerate(member_ids(self._id, self._count)):
                    viewer = views.enter_context(self._generations.view(self._caller, id))
                    relays.append(group.create_task(self._relay(index, viewer)))
                await asyncio.wait(relays)
                for task in background:
                    task.cancel()

    async def _relay(self, index: int, viewer: Viewer) -> None:
        while not viewer.finished:
            for event in map(json.loads, await viewer.read()):
                if index in self._not_started and event["type"] in ("started", "done"):
                    if "error" in event and not self._status_sent:
                        raise failure_of(event, self._translator.field_names)
                    self._not_started.discard(index)
                if piece := self._translator.add(index, event):
                    self._buffer.append(piece)
            if self._streaming:
                await self._flush()

    async def _wait_for_shutdown(self) -> None:
        await self._generations.drain_expired.wait()
        raise unavailable("the gateway is shutting down")

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._idle:
                self._buffer.append(sse.KEEP_ALIVE)
                await self._flush()
            self._idle = True

    async def _flush(self, more: bool = True) -> None:
        try:
            async with asyncio.timeout(self._generations.settings.send_timeout):
                if not self._status_sent:
                    self._status_sent = True
                    start = {"status": 200, "headers": list(sse.HEADERS)}
                    await self._send({"type": "http.response.start", **start})
                async with self._sending:  # several generations write, and must not overtake
                    body = b"".join(self._buffer)
                    self._buffer.clear()
                    if body or not more:
                        self._idle = False
                        message = {"body": body, "more_body": more}
                        await self._send({"type": "http.response.body", **message})
        except OSError:
            raise _ClientGone from None

    async def _end(self, error: TokenwireError | None, scope: Scope, receive: Receive) -> None:
        if self._streaming:
            if error:
                self._buffer.append(self._translator.error_frame(error))
            await self._flush(more=False)
        elif error:
            await self._translator.error_response(error)(scope, receive, self._send)
        else:
            whole = Response(self.body, media_type="application/json")
            await whole(scope, receive, self._send)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise _ClientGone


async def _discard(message: Any) -> None:
    pass
