"""Reads text that arrives in pieces, so that where it was cut makes no difference."""

from functools import cache
from typing import Self

import regex

_LOOKAHEAD = 512  # characters; what hasn't matched by then is no marker, which bounds the work

_compiled = cache(regex.compile)


class IncompleteError(Exception):
    """What comes next can't be told until more text has arrived."""


class Cursor:
    """The text that is yet to be read, and that which is held until its meaning is known."""

    def __init__(self) -> None:
        self.text = ""
        self.held_size = 0
        self._held: list[str] = []

    def __copy__(self) -> Self:
        twin = type(self)()
        twin.text, twin.held_size, twin._held = self.text, self.held_size, self._held.copy()
        return twin

    def peek(self, pattern: str) -> regex.Match[str] | None:
        match = _compiled(pattern).match(self.text, 0, _LOOKAHEAD, partial=True)
        if not (match and match.partial):
            return match
        if len(self.text) < _LOOKAHEAD:
            raise IncompleteError
        return None

    def take(self, pattern: str) -> regex.Match[str] | None:
        if match := self.peek(pattern):
            self.advance(match.end())
        return match

    def advance(self, count: int | None) -> str:
        taken = self.text[:count]
        self.text = self.text[len(taken) :]
        return taken

    def until(self, markers: tuple[str, ...]) -> tuple[str, str]:
        """Take the text before the first marker, and that marker if it has come whole."""
        match = _any_of(markers).search(self.text, partial=True) if markers else None
        before = self.advance(match.start() if match else None)
        if match and not match.partial:
            return before, self.advance(len(match[0]))
        if not before:
            raise IncompleteError
        return before, ""

    def hold(self, text: str) -> None:
        self._held.append(text)
        self.held_size += len(text)

    def release(self) -> str:
        held, self._held, self.held_size = "".join(self._held), [], 0
        return held


@cache
def _any_of(markers: tuple[str, ...]) -> regex.Pattern[str]:
    return regex.compile("|".join(map(regex.escape, markers)))
