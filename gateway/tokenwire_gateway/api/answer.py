"""The HTTP answer to a call: follows its generations, and sends what a translator makes of them."""

import asyncio
import json
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any, ClassVar, Protocol

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenwire.bus.gateway import unavailable
from tokenwire.errors import TokenwireError
from tokenwire_gateway.api.http_errors import error_body, error_response
from tokenwire_gateway.streams.generations import Generations, member_ids
from tokenwire_gateway.streams.viewer import Viewer

KEEP_ALIVE_SECONDS = 5
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
]

Event = dict[str, Any]


class Translator(Protocol):
    streamed: bool
    field_names: ClassVar[dict[str, str]]  # the route's own, where the protocol's differ

    def add(self, index: int, event: Event) -> bytes:
        """Take an event of one generation. Returns what to stream for it, or raises a failure."""

    def body(self) -> Event:
        """The whole answer, if it is not streamed."""


def data(payload: Event) -> bytes:
    return b"data: " + to_json(payload) + b"\n\n"


def failure_of(done: Event, field_names: dict[str, str]) -> TokenwireError:
    message, param = done["error"]["message"], done["error"].get("param")
    if param in field_names:
        message, param = field_names[param] + message.removeprefix(param), field_names[param]
    return TokenwireError(done["error"]["code"], message, param=param)


class _Gone(Exception):
    """The client has left, or has stopped reading."""


class Answer(Response):
    def __init__(
        self,
        generations: Generations,
        owner: str,
        id: str,
        translator: Translator,
        count: int = 1,
        vetted: Collection[int] = (0,),
        stops: bool = True,
    ) -> None:
        """The status waits until the `vetted` generations have started, so it can be a 400."""
        super().__init__()
        self._generations = generations
        self._owner, self._id, self._count = owner, id, count
        self._translator = translator
        self._unvetted = set(vetted)
        self._stops = stops
        self._held: list[bytes] = []
        self._sending = asyncio.Lock()
        self._committed = False
        self._quiet = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        error: TokenwireError | None = unavailable("the gateway could not finish this answer")
        try:
            try:
                await self._follow(receive)
                if not self._translator.streamed:
                    self.body = to_json(self._translator.body())
                error = None
            except* TokenwireError as failures:
                error = failures.exceptions[0]  # type: ignore[assignment]
        except* _Gone:
            self._send = _nowhere
        finally:
            if error and self._stops:
                with suppress(TokenwireError):  # then the lack of a viewer stops it
                    await self._generations.stop(self._owner, self._id)
            with suppress(_Gone):
                await self._end(error, scope, receive)

    async def _follow(self, receive: Receive) -> None:
        with ExitStack() as views:
            async with asyncio.TaskGroup() as group:
                interruptions = (_wait_for_disconnect(receive), self._wait_for_shutdown())
                helpers = list(map(group.create_task, interruptions))
                if self._translator.streamed:
                    helpers.append(group.create_task(self._keep_alive()))
                relays = []
                for index, id in enumerate(member_ids(self._id, self._count)):
                    viewer = views.enter_context(self._generations.view(self._owner, id))
                    relays.append(group.create_task(self._relay(index, viewer)))
                await asyncio.wait(relays)
                for helper in helpers:
                    helper.cancel()

    async def _relay(self, index: int, viewer: Viewer) -> None:
        while not viewer.finished:
            for event in map(json.loads, await viewer.read()):
                if index in self._unvetted and event["type"] in ("started", "done"):
                    if "error" in event and not self._committed:
                        raise failure_of(event, self._translator.field_names)
                    self._unvetted.discard(index)
                if piece := self._translator.add(index, event):
                    self._held.append(piece)
            if self._translator.streamed and (self._committed or not self._unvetted):
                await self._flush()

    async def _wait_for_shutdown(self) -> None:
        await self._generations.out_of_time.wait()
        raise unavailable("the gateway is shutting down")

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._quiet:
                self._held.append(b": keep-alive\n\n")
                await self._flush()
            self._quiet = True

    async def _flush(self, more: bool = True) -> None:
        try:
            async with asyncio.timeout(self._generations.settings.send_timeout):
                if not self._committed:
                    self._committed = True
                    start = {"status": 200, "headers": _STREAM_HEADERS.copy()}
                    await self._send({"type": "http.response.start", **start})
                async with self._sending:  # several generations write, and must not overtake
                    body, self._held = b"".join(self._held), []
                    if body or not more:
                        self._quiet = False
                        message = {"body": body, "more_body": more}
                        await self._send({"type": "http.response.body", **message})
        except OSError:
            raise _Gone from None

    async def _end(self, error: TokenwireError | None, scope: Scope, receive: Receive) -> None:
        # A stream that got past its vetting is a stream, even if it failed in the same breath.
        if self._translator.streamed and (self._committed or not self._unvetted):
            if error:
                self._held.append(data(error_body(error)))
            await self._flush(more=False)
        elif error:
            await error_response(error)(scope, receive, self._send)
        else:
            whole = Response(self.body, media_type="application/json")
            await whole(scope, receive, self._send)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise _Gone


async def _nowhere(message: Any) -> None:
    pass
