"""The protocol's events as SSE, under ids from which an EventSource resumes by itself."""

import json
import re
import zlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from starlette.responses import Response

from tokenwire.bus.log.entries import Entry
from tokenwire.errors import TokenwireError, invalid
from tokenwire.protocol import Frame, encode
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Answer, Event
from tokenwire_gateway.streams import events
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.web import errors

_RETRY_MS = 500  # a browser's own wait of 3 s would let the reply pause


class Cursor(NamedTuple):
    """A reader's place: its last event, and the CRC-32 of the text up to there."""

    seq: int = -1
    crc: int = 0

    @classmethod
    def parse(cls, id: str) -> "Cursor":
        match = re.fullmatch(r"([0-9]{1,15})-([0-9]{1,10})", id)
        if not match or int(match[2]) >= 2**32:
            raise invalid(f"Last-Event-ID: must be an event's id, SEQ-CRC, got {id[:40]!r}")
        return cls(int(match[1]), int(match[2]))


class EventStream(Answer):
    """Relays a generation's frames as they are, after the reader's place."""

    def __init__(
        self, generations: Generations, caller: Caller, id: str, after: Entry | None, crc: int
    ) -> None:
        super().__init__(
            generations, caller, id, _Numbering(crc), 1, (), False, resumable=True, after=after
        )
        self._buffer.append(b"retry: %d\n\n" % _RETRY_MS)

    async def _events(self, frames: list[Frame]) -> AsyncIterator[Event]:
        turns = events.Turns()
        for frame in frames:
            read = events.scores_head if frame.type == "prompt_scores" else json.loads
            yield read(frame) | {"frame": frame}
            await turns.yield_if_due()


def come_back_later(error: TokenwireError) -> Response:
    """A passing refusal. An EventSource would take any status but 200 as final."""
    wait = b"retry: %d\n\n" % round(1000 * (error.retry_after or 0))
    headers = {name.decode(): value.decode() for name, value in sse.HEADERS}
    return Response(wait + _error_frame(error), headers=headers)


class _Numbering:
    """Gives each logged event its id."""

    streamed = True

    def __init__(self, crc: int) -> None:
        self.field_names: dict[str, str] = {}
        self._crc = crc

    def add(self, index: int, event: Event) -> bytes:
        data = sse.frame(event["frame"].encode())
        if "seq" not in event:
            return data
        self._crc = zlib.crc32(event.get("text", "").encode(), self._crc)
        return b"id: %d-%d\n%b" % (event["seq"], self._crc, data)

    def body(self) -> Event:
        raise NotImplementedError("events are only ever streamed")

    def error_frame(self, error: TokenwireError) -> bytes:
        return _error_frame(error)

    def error_response(self, error: TokenwireError) -> Response:
        return errors.error_response(error)


def _error_frame(error: TokenwireError) -> bytes:
    return sse.frame(encode("error", **error.fields()).encode())
