"""The protocol's events as SSE, under ids from which an EventSource resumes by itself."""

import re
import zlib
from typing import NamedTuple, Self

from pydantic_core import from_json
from starlette.responses import Response

from tokenwire.errors import TokenwireError, invalid
from tokenwire.protocol import Frame, encode, scores_head
from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Translator
from tokenwire_gateway.streams.events import Turns

_RETRY_MS = 500  # a browser's own wait of 3 s would let the reply pause


class EventId(NamedTuple):
    """A reader's place: its last event, and the CRC-32 of the text up to there."""

    seq: int = -1
    crc: int = 0

    @classmethod
    def parse(cls, id: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,15})-([0-9]{1,10})", id)
        if not match or int(match[2]) >= 2**32:
            raise invalid(f"Last-Event-ID: must be an event's id, SEQ-CRC, got {id[:40]!r}")
        return cls(int(match[1]), int(match[2]))


class EventStream(Translator):
    """Relays a generation's frames as they are, and gives each logged event its id."""

    resumable = True

    def __init__(self, crc: int) -> None:
        super().__init__()
        self._crc = crc
        self.unsent.append(b"retry: %d\n\n" % _RETRY_MS)

    async def take(self, index: int, frames: list[Frame]) -> None:
        turns = Turns()
        for frame in frames:
            event = scores_head(frame) if frame.type == "prompt_scores" else from_json(frame)
            if "seq" in event:
                self._crc = zlib.crc32(event.get("text", "").encode(), self._crc)
                self.unsent.append(b"id: %d-%d\n" % (event["seq"], self._crc))
            self.unsent.append(sse.frame(frame.encode()))
            await turns.yield_if_due()

    @staticmethod
    def error_frame(error: TokenwireError) -> bytes:
        return sse.frame(encode("error", **error.fields()).encode())


def come_back_later(error: TokenwireError) -> Response:
    """A passing refusal. An EventSource would take any status but 200 as final."""
    wait = b"retry: %d\n\n" % round(1000 * (error.retry_after or 0))
    headers = {name.decode(): value.decode() for name, value in sse.HEADERS}
    return Response(wait + EventStream.error_frame(error), headers=headers)
