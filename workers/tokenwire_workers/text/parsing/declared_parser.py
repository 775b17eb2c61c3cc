"""The parser for models whose tokenizer declares their format in a `response_template`."""

from collections.abc import Callable, Collection
from typing import Any

from tokenwire_workers.text.parsing.parser import MALFORMED, Delta, open_call, read_call

_THINKING_FIELDS = {"thinking", "reasoning", "reasoning_content"}


class DeclaredParser:
    """transformers' parser for a `response_template`. A call comes whole, when it closes."""

    held_size = 0

    def __init__(
        self,
        parser: Any,
        markers: dict[int, str],
        tools: Collection[str],
        id_prefix: str,
        trims: bool,
    ) -> None:
        """If it `trims`, line breaks after the thinking or a call are layout."""
        self._trims = trims
        self._strip = False
        self.markers = markers
        self.closed_calls = 0
        self._parser = parser
        self._tools = tools
        self._id_prefix = id_prefix
        self._call_text: str | None = None  # all that was fed since a call opened

    def add(self, text: str) -> Delta:
        return self._translate(lambda: self._parser.feed(text), text)

    def peek(self, text: str) -> str:
        return ""

    def ending_with(self, text: str, final: bool) -> Delta:
        if not final:
            return Delta(text)
        return self._translate(lambda: self._parser.feed(text) + self._parser.finalize()[1], text)

    def _translate(self, parse: Callable[[], list[dict[str, Any]]], text: str) -> Delta:
        delta = Delta()
        if self._parser is None:
            return Delta(text)
        if self._call_text is not None:
            self._call_text += text
        try:
            for event in parse():
                self._take(event, delta)
        except MALFORMED:
            # The parser can't go on after a malformed call. It and all after it stay text.
            delta.text += text if self._call_text is None else self._call_text
            self._parser = None
        return delta

    def _take(self, event: dict[str, Any], delta: Delta) -> None:
        kind, field = event["type"], event["field"]
        if kind == "region_close":
            self._strip = self._trims
        if field != "tool_calls":
            if kind == "region_chunk" and field in _THINKING_FIELDS:
                delta.reasoning += event["text"]
            elif kind == "region_chunk":
                text = event["text"].lstrip("\n") if self._strip else event["text"]
                self._strip &= not text
                delta.text += text
        elif kind == "region_open":
            self._call_text = ""
        elif kind == "region_chunk":
            self._call_text = self._call_text or event["text"]
        else:
            found = event["value"] if isinstance(event["value"], list) else [event["value"]]
            for call in [read_call(each, self._tools) for each in found]:
                delta.tool_calls.append(open_call(self._id_prefix, self.closed_calls, *call))
                self.closed_calls += 1
            self._call_text = None
