"""Readers that turn a call's arguments, in each way of writing them, into JSON as they come."""

import json
import re
from contextlib import suppress
from typing import Any, Protocol

from regex import escape

from tokenwire_workers.text.forms import CallForm, Pairs, Quoted, fill
from tokenwire_workers.text.parsing.cursor import Cursor, IncompleteError
from tokenwire_workers.text.parsing.fit import Fit
from tokenwire_workers.text.schemas import ArgumentSchemas, Json, members, required, walk

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja writes them
_PLAIN_KEY = re.compile(r"[\w.-]+")
_NO_MARKER = r"(?!<\||<\w+\|>)"
_SCALAR = r"(?:-?\d[\d.eE+-]*|true|false|null|True|False|None)\s*[,}]"


class Reader(Protocol):
    done: bool

    def read(self, cursor: Cursor) -> str:
        """Take a step, and give the JSON that it adds."""

    def ending(self, rest: str) -> str:
        """The JSON of text that was still unread when the reply was cut short."""


def reader_for(form: CallForm, parameters: Json) -> Reader:
    if isinstance(form.arguments, Pairs):
        return PairsReader(form.arguments, fill(form.tails[0]), parameters)
    if isinstance(form.arguments, Quoted):
        return QuotedReader(form.arguments.quote, parameters)
    return JsonReader()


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

    def __init__(self, form: Pairs, tail: str, parameters: Json) -> None:
        """`tail` ends a call. At the end of a reply it also ends a value that was left open."""
        self.done = False
        self._form = form
        self._tails = ("\n" + tail, tail)
        self._tail_in_text = rf"\n?{escape(tail)}(?=(?s:..))"  # one line break may end the reply
        self._arguments = ArgumentSchemas(parameters)
        self._lead = "{"
        self._schemas: list[Json] = []  # of the value that is being read
        self._types: set[str] | None = None  # that they name; None between values
        self._in_string = False

    def read(self, cursor: Cursor) -> str:
        if self._types is None:
            return self._key(cursor)
        text, end = self._value_text(cursor)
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
        text = rest.removesuffix("\n")
        for tail in filter(text.endswith, self._tails):
            text = text.removesuffix(tail)
            return (_escaped(text) + '"' if self._in_string else self._typed(text)) + "}"
        return _escaped(rest) if self._in_string else rest

    def _value_text(self, cursor: Cursor) -> tuple[str, str]:
        if tail := cursor.take(self._tail_in_text):
            return tail[0], ""
        text, end = cursor.until(self._form.value_ends + self._tails)
        if end in self._tails:  # what follows it will tell
            cursor.text, end = end + cursor.text, ""
        return text, end

    def _key(self, cursor: Cursor) -> str:
        key = cursor.take(self._form.key_pattern)
        if not key:
            cursor.take(self._form.end_pattern)
            self.done = True
            return "{}" if self._lead == "{" else "}"
        self._schemas, self._types = self._arguments.of(key[1])
        lead, self._lead = self._lead, ", "
        return f'{lead}"{_escaped(key[1])}": '

    def _held_value(self, cursor: Cursor, types: set[str], is_whole: bool) -> str:
        may_be_null = "null" in types and cursor.held_size <= len("null")
        if types - {"null"} == {"string"} and not may_be_null:
            self._in_string = True
            return '"' + _escaped(cursor.release()) + ('"' if is_whole else "")
        return self._typed(cursor.release()) if is_whole else ""

    def _typed(self, text: str) -> str:
        return _typed(text, {"anyOf": self._schemas or [True]}, self._arguments.root)


class QuotedReader:
    """Rewrites bare keys and specially quoted strings as JSON, a word at a time."""

    def __init__(self, quote: str, parameters: Json) -> None:
        self.done = False
        self._quote = quote
        # A key may hold colons. It ends at the first that a value follows.
        self._key_pattern = (
            rf"(?!\s*[,}}])(?:{_NO_MARKER}[^:])*(?::(?:{_NO_MARKER}[^:,])*)*?"
            rf'(?=:\s*(?:{escape(quote)}|[{{["]|{_SCALAR}))'
        )
        keys = {k for s in walk(parameters) for k in (*members(s, "properties"), *required(s))}
        self._odd_keys = sorted((k + ":" for k in keys if not _PLAIN_KEY.fullmatch(k)), key=len)
        self._open = ""  # the brackets that are yet to be closed
        self._in_string = self._at_key = False

    def read(self, cursor: Cursor) -> str:
        if self._in_string:
            text, end = cursor.until((self._quote,))
            self._in_string = not end
            return _escaped(text) + ('"' if end else "")
        if self._at_key and (key := self._key(cursor)) is not None:
            self._at_key = False
            return f'"{_escaped(key)}"'
        if cursor.take(rf"\s*{escape(self._quote)}"):
            self._in_string, self._at_key = True, False
            return '"'
        if mark := cursor.take(r"\s*([][{},:])"):
            return self._punctuate(mark[1])
        if word := cursor.take(r'\s*("(?:[^"\\]|\\.)*"|[^]["{},<\s][^][{},<]*(?=[]},<]))'):
            return word[1] if word[1].startswith('"') else _typed(word[1], {}, {})
        self.done = True
        return ""

    def ending(self, rest: str) -> str:
        return _escaped(rest) if self._in_string else rest

    def _key(self, cursor: Cursor) -> str | None:
        for listed in reversed(self._odd_keys):  # only the schema can tell where these end
            if cursor.text.startswith(listed):
                return cursor.advance(len(listed) - 1)
            if listed.startswith(cursor.text):
                raise IncompleteError
        key = cursor.take(self._key_pattern) or cursor.take(r"(?!\s*,)[^:{}<]+(?=:)")
        return key[0].strip().strip('"') if key else None

    def _punctuate(self, mark: str) -> str:
        if mark in "{[":
            self._open += mark
        elif mark in "}]":
            self._open = self._open[:-1]
        self.done = not self._open
        self._at_key = mark in "{," and self._open.endswith("{")
        return mark + " " if mark in ",:" else mark


def _typed(text: str, schema: Json, root: Json) -> str:
    """Bare text as JSON: what it reads as, unless the schema takes it only as a string."""
    word = _PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        value, fit = json.loads(word, parse_constant=_refuse), Fit(root)
        if not isinstance(value, str) and (not fit.holds(text, schema) or fit.holds(value, schema)):
            return word
    return f'"{_escaped(text)}"'


def _refuse(constant: str) -> Any:
    raise ValueError(f"{constant} is not JSON")


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
