"""The parser for models that write `<think>` and `<tool_call>` tags."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from copy import copy

from tokenwire_workers.text.parser import MALFORMED, Delta, open_call, read_call

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

_CALL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"arguments"\s*:\s*(?=\{)')


class TagParser:
    """The common form: `<think>` first, and calls as JSON in `<tool_call>` tags.

    Each state takes what it can from the buffer, and returns the next state, or None to wait.
    """

    def __init__(
        self, markers: dict[int, str], tools: Collection[str], id_prefix: str, opening: str
    ) -> None:
        """`opening` is `think` if the prompt has opened the thinking, `answer` if none can come."""
        self.markers = markers
        self._tools = tools
        self._id_prefix = id_prefix
        self._state = opening
        self._buffer = ""
        self._strip = opening == "think"
        self._calls = self.closed_calls = 0
        self._depth, self._in_string, self._escaped = 0, False, False

    def add(self, text: str) -> Delta:
        delta = Delta()
        self._buffer += text
        while self._buffer:
            if self._strip:  # the line breaks around tags are layout, not content
                self._buffer = self._buffer.lstrip()
                self._strip = not self._buffer
            take: Callable[[Delta], str | None] = getattr(self, f"_{self._state}")
            if (state := take(delta)) is None:
                break
            self._state = state
        return delta

    def peek(self, text: str) -> str:
        return copy(self).add(text).text

    def ending_with(self, text: str, final: bool) -> Delta:
        if not (text or self._buffer or self._state == "call"):
            return Delta()
        rest = copy(self)
        delta = rest.add(text)
        if rest._state == "think":
            delta.reasoning += rest._buffer
        elif rest._state == "call":
            rest._whole_call(rest._buffer, "", delta)
        elif rest._state in ("start", "answer"):
            delta.text += rest._buffer
        return delta

    def _until(self, tag: str) -> tuple[str, bool]:
        """Take the text before `tag`, and whether it came. Leaves what may become the tag."""
        before, found, self._buffer = self._buffer.partition(tag)
        if not found and (start := before.rfind("<")) >= 0 and tag.startswith(before[start:]):
            before, self._buffer = before[:start], before[start:]
        return before, bool(found)

    def _start(self, delta: Delta) -> str | None:
        opening = self._buffer.lstrip()
        if opening.startswith(THINK_OPEN):
            self._buffer, self._strip = opening.removeprefix(THINK_OPEN), True
            return "think"
        return None if THINK_OPEN.startswith(opening) else "answer"

    def _think(self, delta: Delta) -> str | None:
        thought, closed = self._until(THINK_CLOSE)
        delta.reasoning += thought
        self._strip |= closed
        return "answer" if closed else None

    def _answer(self, delta: Delta) -> str | None:
        if not self._tools:
            delta.text, self._buffer = delta.text + self._buffer, ""
            return None
        text, opened = self._until(CALL_OPEN)
        delta.text += text
        return "call" if opened else None

    def _call(self, delta: Delta) -> str | None:
        head = _CALL_HEAD.match(self._buffer)
        if head and head[1] in self._tools:
            self._open(head[1], "", delta)
            self._buffer = self._buffer[head.end() :]
            self._depth, self._in_string, self._escaped = 0, False, False
            return "arguments"
        if self._buffer.lstrip()[:1] not in ("", "{"):  # prose that mentions the tag
            delta.text += CALL_OPEN
            return "answer"
        if CALL_CLOSE not in self._buffer:
            return None
        self._whole_call(self._until(CALL_CLOSE)[0], CALL_CLOSE, delta)
        return "answer"

    def _whole_call(self, body: str, closing: str, delta: Delta) -> None:
        """A call in another order of keys. What is no call to a known tool stays text."""
        with suppress(*MALFORMED):
            self._open(*read_call(json.loads(body), self._tools), delta)
            self.closed_calls += 1
            self._strip = True
            return
        delta.text += CALL_OPEN + body + closing

    def _open(self, name: str, arguments: str, delta: Delta) -> None:
        delta.tool_calls.append(open_call(self._id_prefix, self._calls, name, arguments))
        self._calls += 1

    def _arguments(self, delta: Delta) -> str | None:
        end = self._find_end_of_object()
        piece = self._buffer[:end]
        self._buffer = self._buffer[len(piece) :]
        if delta.tool_calls:
            delta.tool_calls[-1]["function"]["arguments"] += piece
        elif piece:
            delta.tool_calls.append({"index": self._calls - 1, "function": {"arguments": piece}})
        self.closed_calls += end is not None
        return None if end is None else "close"

    def _find_end_of_object(self) -> int | None:
        for at, character in enumerate(self._buffer):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == "<":  # the closing tag, too early
                return at
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return at + 1
        return None

    def _close(self, delta: Delta) -> str | None:
        """The model may leave out the closing tag, or put another call before it."""
        self._buffer = self._buffer.lstrip("}, \t\r\n")
        if self._buffer.startswith(CALL_CLOSE):
            self._buffer, self._strip = self._buffer.removeprefix(CALL_CLOSE), True
        elif CALL_CLOSE.startswith(self._buffer):
            return None
        elif self._buffer.startswith("{"):
            return "call"
        return "answer"
