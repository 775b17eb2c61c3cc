"""Readers that turn a call's arguments, in each way of writing them, into JSON as they come."""

import json
from contextlib import suppress
from typing import Any, Protocol

from regex import escape

from tokenwire_workers.text.forms import Pairs, Quoted
from tokenwire_workers.text.parsing.cursor import Cursor
from tokenwire_workers.text.schemas import Json, argument_types, type_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja writes them


class Reader(Protocol):
    done: bool

    def read(self, cursor: Cursor) -> str:
        """Take a step, and give the JSON that it adds."""

    def ending(self, rest: str) -> str:
        """The JSON of text that was still unread when the reply was cut short."""


def reader_for(form: Pairs | Quoted | None, parameters: Json) -> Reader:
    if isinstance(form, Pairs):
        return PairsReader(form, parameters)
    return QuotedReader(form.quote) if form else JsonReader()


class JsonReader:
    """Passes a JSON object through, and finds its end."""

    def __init__(self) -> None:
        self.done = False
        self._depth = 0
        self._in_string = self._escaped = False

    def read(self, cursor: Cursor) -> str:
        if not self._depth and not cursor.take(r"\s*(?=\{)"):
            self.done = True
            return "{}"
        end = self._find_end(cursor.text)
        self.done = end is not None
        return cursor.advance(end)

    def ending(self, rest: str) -> str:
        return ""

    def _find_end(self, text: str) -> int | None:
        for at, character in enumerate(text):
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


class PairsReader:
    """Streams a value that can only be a string, and holds any other until it is whole."""

    def __init__(self, form: Pairs, parameters: Json) -> None:
        self.done = False
        self._form = form
        self._parameters = parameters
        self._lead = "{"
        self._types: set[str] | None = None  # of the value that is being read
        self._in_string = False

    def read(self, cursor: Cursor) -> str:
        if self._types is None:
            return self._key(cursor)
        text, end = cursor.until(self._form.value_ends)
        if self._in_string:
            piece = _escaped(text) + ('"' if end else "")
        else:
            cursor.hold(text)
            piece = self._held_value(cursor, self._types, is_whole=bool(end))
        if end:
            self._types, self._in_string = None, False
        return piece

    def ending(self, rest: str) -> str:
        if self._types is None:
            return ""
        return _escaped(rest) if self._in_string else rest

    def _key(self, cursor: Cursor) -> str:
        key = cursor.take(self._form.key_pattern)
        if not key:
            cursor.take(self._form.end_pattern)
            self.done = True
            return "{}" if self._lead == "{" else "}"
        self._types = argument_types(self._parameters, key[1])
        lead, self._lead = self._lead, ", "
        return f'{lead}"{_escaped(key[1])}": '

    def _held_value(self, cursor: Cursor, types: set[str], is_whole: bool) -> str:
        may_be_null = "null" in types and cursor.held_size <= len("null")
        if types - {"null"} == {"string"} and not may_be_null:
            self._in_string = True
            return '"' + _escaped(cursor.release()) + ('"' if is_whole else "")
        return _typed(cursor.release(), types) if is_whole else ""


class QuotedReader:
    """Rewrites bare keys and specially quoted strings as JSON, a word at a time."""

    def __init__(self, quote: str) -> None:
        self.done = False
        self._quote = quote
        self._open = ""  # the brackets that are yet to be closed
        self._in_string = self._at_key = False

    def read(self, cursor: Cursor) -> str:
        if self._in_string:
            text, end = cursor.until((self._quote,))
            self._in_string = not end
            return _escaped(text) + ('"' if end else "")
        if cursor.take(rf"\s*{escape(self._quote)}"):
            self._in_string = True
            return '"'
        if mark := cursor.take(r"\s*([][{},:])"):
            return self._punctuate(mark[1])
        if self._at_key and (key := cursor.take(r"[^:{}<]+(?=:)")):
            return '"' + _escaped(key[0].strip().strip('"')) + '"'
        if word := cursor.take(r'\s*("(?:[^"\\]|\\.)*"|[^]["{},<\s][^][{},<]*(?=[]},<]))'):
            return word[1] if word[1].startswith('"') else _typed(word[1], set())
        self.done = True
        return ""

    def ending(self, rest: str) -> str:
        return _escaped(rest) if self._in_string else rest

    def _punctuate(self, mark: str) -> str:
        if mark in "{[":
            self._open += mark
        elif mark in "}]":
            self._open = self._open[:-1]
        self.done = not self._open
        self._at_key = mark in "{," and self._open.endswith("{")
        return mark + " " if mark in ",:" else mark


def _typed(text: str, types: set[str]) -> str:
    """Bare text as JSON: a string, unless it reads as something else that the schema expects."""
    word = _PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        kind = type_of(json.loads(word, parse_constant=_refuse))
        is_expected = kind in types or (kind == "integer" and "number" in types)
        if kind != "string" and (is_expected or "string" not in types):
            return word
    return f'"{_escaped(text)}"'


def _refuse(constant: str) -> Any:
    raise ValueError(f"{constant} is not JSON")


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
