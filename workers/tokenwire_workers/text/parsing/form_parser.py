"""The one parser for every form in `forms`."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from typing import NamedTuple, Self

from regex import escape

from tokenwire_workers.text.forms import ReplyFormat
from tokenwire_workers.text.parsing.arguments import JsonReader, Reader, reader_for
from tokenwire_workers.text.parsing.cursor import Cursor, IncompleteError
from tokenwire_workers.text.parsing.parser import MALFORMED, Delta, Opening, read_call
from tokenwire_workers.text.schemas import Json


class Cue(NamedTuple):
    """A call that has just begun, as its written form would have it so far."""

    text: str
    tool: str | None  # None until its name has come


class FormParser:
    """Splits a reply into thinking, answer and calls. What is no call to a known tool stays text.

    Each state takes what it can from the cursor and names the next, or raises `IncompleteError`.
    """

    def __init__(
        self,
        format: ReplyFormat,
        tools: Mapping[str, Json],
        opening: Opening = "may think",
        *,
        markers: dict[int, str] | None = None,
        id_prefix: str = "call_",
        constrained: bool = False,
        midway: bool = False,
    ) -> None:
        """`tools` has each one's parameters. A `constrained` answer is all one message.

        If the prompt has left a thought `midway`, a leading space is part of its text.
        """
        self.markers = markers or {}
        self.closed_calls = 0
        self.cue: Cue | None = None  # from the last `add`
        self._form, self._thinking = calls, thinking = format.calls, format.thinking
        self._tools = tools
        self._id_prefix = id_prefix
        self._blank = "\n" if constrained else None  # a grammar may want a leading space
        self._thought_ends = _with_layout(thinking.closer, 1 if thinking.trims else 0)
        has_messages = thinking.turn and not constrained
        self._answer_ends: tuple[str, ...] = (thinking.closer,) if has_messages else ()
        if tools and calls.opener:
            self._answer_ends += _with_layout(calls.opener, 2 if calls.trims else 0)
        self._state = "think" if opening == "in thought" else "start"
        self._may_think = opening == "may think"
        self._strip = opening == "in thought" and not midway
        self._cursor = Cursor()
        self._reader: Reader = JsonReader()
        self._opener = ""  # of the call that is being read, in case it proves to be text

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cursor=copy(self._cursor), _reader=copy(self._reader))
        return twin

    @property
    def held_size(self) -> int:
        return self._cursor.held_size

    @property
    def is_thinking(self) -> bool:
        return self._state == "think"

    def add(self, text: str) -> Delta:
        delta, cursor = Delta(), self._cursor
        self.cue = None
        cursor.text += text
        with suppress(IncompleteError):
            while cursor.text:
                if self._strip:
                    cursor.text = cursor.text.lstrip(self._blank)
                    self._strip = not cursor.text
                else:
                    take: Callable[[Delta], str] = getattr(self, f"_{self._state}")
                    self._state = take(delta)
        return delta

    def peek(self, text: str) -> str:
        return copy(self).add(text).text

    def ending_with(self, text: str, final: bool) -> Delta:
        if not (text or self._cursor.text or self.held_size or self._state == "call"):
            return Delta()
        twin = copy(self)
        delta = twin.add(text)
        state, rest = twin._state, twin._cursor.release() + twin._cursor.text
        if state == "think":
            delta.reasoning += rest
        elif state == "arguments":
            delta.extend_call(twin.closed_calls, twin._reader.ending(rest))
        elif state in ("call", "whole"):
            twin._take_whole(rest, "", delta)
        elif state == "answer" or (state == "start" and not self._thinking.turn):  # or a header
            delta.text += rest
        return delta

    def _start(self, delta: Delta) -> str:
        cursor, form, thinking = self._cursor, self._form, self._thinking
        opener = rf"\s*(?:{escape(thinking.turn)})?{escape(thinking.opener)}"
        if self._may_think and cursor.take(opener):
            self._strip = True
            return "think"
        bare = self._tools and form.bare_pattern and cursor.peek(form.bare_pattern)
        if bare and (bare["name"] is None or bare["name"] in self._tools):
            self._opener = ""
            return "call"
        if thinking.answer_pattern:
            cursor.take(thinking.answer_pattern)
        return "answer"

    def _think(self, delta: Delta) -> str:
        thought, end = self._cursor.until(self._thought_ends)
        delta.reasoning += thought
        if not end:
            return "think"
        self._may_think = bool(self._thinking.turn)
        self._strip = not self._thinking.turn
        return "start"

    def _answer(self, delta: Delta) -> str:
        text, end = self._cursor.until(self._answer_ends)
        delta.text += text
        if not end:
            return "answer"
        if end == self._thinking.closer:
            return "start"
        self._opener = end
        self.cue = Cue(self._form.opener + self._cursor.text, None)
        return "call"

    def _call(self, delta: Delta) -> str:
        cursor, form = self._cursor, self._form
        head = cursor.peek(form.head_pattern)
        if head and (name := head["name"]) in self._tools:
            cursor.advance(head.end())
            delta.open_call(self._id_prefix, self.closed_calls, name, "")
            self._reader = reader_for(form, self._tools[name])
            written, rest = form.lead(name), cursor.text.lstrip()
            self.cue = Cue(written + rest if rest else written.rstrip(), name)
            return "arguments"
        in_list = r"\[?\s*" if form.before else ""
        if form.is_object and (lead := cursor.take(rf"\s*{in_list}(?=\{{)")):
            self._opener += lead[0]
            self._reader = JsonReader()
            return "whole"
        delta.text += self._opener  # prose that mentions it
        return "answer"

    def _whole(self, delta: Delta) -> str:
        """A call with its keys in another order, which can't stream, since its name comes late."""
        cursor, closer = self._cursor, self._form.closer
        text, end = cursor.until((closer,)) if closer else (self._reader.read(cursor), "")
        cursor.hold(text)
        if not (end or self._reader.done):
            return "whole"
        self._strip = self._take_whole(cursor.release(), end, delta)
        return "close" if self._strip and not closer else "answer"

    def _arguments(self, delta: Delta) -> str:
        delta.extend_call(self.closed_calls, self._reader.read(self._cursor))
        self.closed_calls += self._reader.done
        return "close" if self._reader.done else "arguments"

    def _close(self, delta: Delta) -> str:
        """The model may leave out the closer, or put another call before it."""
        cursor, form = self._cursor, self._form
        cursor.text = cursor.text.lstrip(form.stray_characters + " \t\r\n")
        if not cursor.text or (form.id_pattern and cursor.take(form.id_pattern)):
            return "close"
        if form.closer and cursor.take(escape(form.closer)):
            self._strip = True
        elif form.is_object and cursor.text.startswith("{"):
            self._opener = ""
            return "call"
        return "start" if self._thinking.turn else "answer"

    def _take_whole(self, body: str, closer: str, delta: Delta) -> bool:
        with suppress(*MALFORMED):
            name, arguments = read_call(json.loads(body), self._tools)
            delta.open_call(self._id_prefix, self.closed_calls, name, arguments)
            self.closed_calls += 1
            self.cue = Cue(self._form.lead(name) + arguments + self._form.tails[0], name)
            return True
        delta.text += self._opener + body + closer
        return False


def _with_layout(marker: str, line_breaks: int) -> tuple[str, ...]:
    return tuple("\n" * count + marker for count in range(line_breaks + 1))
