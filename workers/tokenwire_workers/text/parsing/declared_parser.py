"""The parser for models whose tokenizer declares their format in a `response_template`."""

import json
from collections.abc import Collection
from typing import Any

import regex

from tokenwire_workers.text.parsing.parser import MALFORMED, Delta, read_call
from tokenwire_workers.text.schemas import Json

_THINKING_FIELDS = {"thinking", "reasoning", "reasoning_content"}


def thinking_field(declared: Json | None) -> Json | None:
    fields = (declared or {}).get("fields", {})
    return next((fields[name] for name in fields if name in _THINKING_FIELDS), None)


def thought_closer(field: Json) -> str:
    """What ends a thought. Empty if that is a pattern which its own words don't match."""
    if close := field.get("close"):
        return str(close if isinstance(close, str) else close[0])
    pattern = field.get("close_pattern", "")
    words = regex.sub(r"\\s[*?]|\\n[*?]|\\(?=\W)", "", pattern)
    return words if regex.fullmatch(pattern, words) else ""


def words_of(declared: Any) -> str:
    """All or part of a `response_template`, as a text in which to look for a token."""
    return json.dumps(declared, ensure_ascii=False).replace("\\", "")


class DeclaredParser:
    """transformers' parser for a `response_template`. A call comes whole, when it closes."""

    held_size = 0

    def __init__(
        self,
        parser: Any,
        declared: Json,
        markers: dict[int, str],
        ends: dict[int, str],
        tools: Collection[str],
        id_prefix: str,
        trims: bool,
    ) -> None:
        """`ends` end a reply. If it `trims`, line breaks after a thought or a call are layout."""
        self._trims = trims
        self._strip = False
        self.markers = markers | ends
        self._ends = set(ends.values())
        self._fields = declared["fields"]
        self._open_field: str | None = None
        self.closed_calls = 0
        self._parser = parser
        self._tools = tools
        self._id_prefix = id_prefix
        self._call_text: str | None = None  # all that was fed since a call opened
        for event in parser.initial_events:  # those of the prompt
            self._note_region(event)

    @property
    def is_thinking(self) -> bool:
        return self._parser is not None and self._open_field in _THINKING_FIELDS

    def add(self, text: str) -> Delta:
        # An end token that is no part of the open field's closer would spoil that field.
        if text in self._ends and text not in words_of(self._fields.get(self._open_field)):
            return Delta()
        return self._read(text, final=False)

    def peek(self, text: str) -> str:
        return ""

    def ending_with(self, text: str, final: bool) -> Delta:
        return self._read(text, final) if final else Delta(text)

    def _read(self, text: str, final: bool) -> Delta:
        delta = Delta() if self._parser else Delta(text)
        if self._parser:
            self._feed(text, final, delta)
        for end in self._ends:
            delta.text = delta.text.removesuffix(end)
            delta.reasoning = delta.reasoning.removesuffix(end)
        return delta

    def _feed(self, text: str, final: bool, delta: Delta) -> None:
        if self._call_text is not None:
            self._call_text += text
        try:
            for event in self._parser.feed(text) + (self._parser.finalize()[1] if final else []):
                self._take(event, delta)
        except MALFORMED:
            # The parser can't go on after a malformed call. It and all after it stay text.
            delta.text += text if self._call_text is None else self._call_text
            self._parser = None

    def _note_region(self, event: dict[str, Any]) -> None:
        self._open_field = None if event["type"] == "region_close" else event["field"]

    def _take(self, event: dict[str, Any], delta: Delta) -> None:
        kind, field = event["type"], event["field"]
        self._note_region(event)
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
                delta.open_call(self._id_prefix, self.closed_calls, *call)
                self.closed_calls += 1
            self._call_text = None
