"""Keeps a control token that someone typed from being taken for the template's own.

transformers' `sanitize_control_tokens` does so only within one call that renders and tokenizes
everything, which can neither stop at the context nor spare the markers that we write ourselves.
"""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

BREAK = "\ufdd0"  # no character of any text. No token spans one, and it is not itself encoded
_PIECE = 2**16  # characters that are searched at once, which holds the GIL
_TRAILING_SPACES = 8


class Escaper:
    """Puts a `BREAK` inside each of some tokens, wherever a text spells one."""

    def __init__(self, tokens: Collection[str]) -> None:
        by_initial = groupby(sorted(token for token in tokens if len(token) > 1), lambda t: t[0])
        self._reach = max(map(len, tokens), default=0) + _TRAILING_SPACES + 1
        self._patterns = {
            initial: re.compile(
                f"{re.escape(initial)}(?={_tree([token[1:] for token in group], may_end=False)})"
            )
            for initial, group in by_initial
        }

    def escape(self, value: Any) -> Any:
        if isinstance(value, str):
            for initial in self._patterns:
                starts = range(0, len(value) if initial in value else 0, _PIECE)
                value = "".join([self._piece(initial, value, at) for at in starts]) or value
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(member) for key, member in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def _piece(self, initial: str, text: str, start: int) -> str:
        """It is searched together with what follows it, since a token may lie across its end."""
        pattern, end = self._patterns[initial], start + _PIECE
        broken = initial.replace("\\", r"\\") + BREAK  # a constant is far quicker to put in
        both = pattern.sub(broken, text[start : end + self._reach])
        return both[: len(both) - len(pattern.sub(broken, text[end : end + self._reach]))]


def _tree(words: list[str], may_end: bool = True) -> str:
    """A pattern for sorted words, whose cost doesn't grow with their number.

    A text that ends within one matches too, since the template might complete it.
    """
    if "" in words:
        return ""
    options = [
        re.escape(initial) + _tree([word[1:] for word in group])
        for initial, group in groupby(words, lambda word: word[0])
    ]
    return "(?:" + "|".join(options + [rf"\s{{0,{_TRAILING_SPACES}}}\Z"] * may_end) + ")"
