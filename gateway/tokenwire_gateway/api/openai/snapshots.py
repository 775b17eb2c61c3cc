"""`stream_mode: denoise`: one reply as snapshots of ranges of its tokens, then as a whole."""

from tokenwire.deltas import Parts
from tokenwire.protocol import Event
from tokenwire_gateway.api.answer import Json

# A left-to-right reply is cut into ranges too, or each token would resend all before it.
_RANGE = 16


class Snapshots:
    """A snapshot replaces those that it overlaps, so a range's start never moves."""

    def __init__(self) -> None:
        self._parts = Parts()
        self._ids: list[int] = []
        self._start = 0  # of the final tokens that have not been sent for the last time
        self._text = ""  # theirs
        self._nfe = 0
        self._sent: Json | None = None

    def add(self, event: Event) -> list[Json]:
        if event["type"] == "draft":
            settled = self._show_final()
            self._close_range()
            fields = ("text", "token_ids", "token_offset", "nfe")
            return settled + self._show({name: event.get(name) for name in fields})
        if event["type"] not in ("token", "done"):
            return []
        self._parts.add(event)
        if event["type"] == "done":
            self._text += event["text"]
            self._nfe = event.get("nfe", self._nfe)
            return self._show_final()
        by_blocks = "nfe" in event
        if not by_blocks and len(self._ids) - self._start == _RANGE:
            self._close_range()
        self._ids.append(event["token_id"])
        self._text += event["text"]
        self._nfe = event.get("nfe", len(self._ids))
        # A block's tokens come together, and the draft before them has shown them already.
        return [] if by_blocks else self._show_final()

    def final(self) -> Json:
        more = {"reasoning_content": self._parts.reasoning, "tool_calls": self._parts.tool_calls}
        return {
            "event": "final",
            "text": self._parts.text,
            "token_ids": self._ids,
            "nfe": self._nfe,
        } | {name: value for name, value in more.items() if value}

    def _close_range(self) -> None:
        self._start, self._text = len(self._ids), ""

    def _show_final(self) -> list[Json]:
        ids = self._ids[self._start :]
        fields = {"text": self._text, "token_ids": ids, "token_offset": self._start}
        return self._show(fields | {"nfe": self._nfe}) if ids else []

    def _show(self, fields: Json) -> list[Json]:
        if fields == self._sent:
            return []
        self._sent = fields
        return [{"event": "buffer_snapshot"} | fields]
