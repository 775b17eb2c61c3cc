"""Keeps a control token that someone typed from being taken for the template's own.

transformers' `sanitize_control_tokens` does so only within one call that renders and tokenizes
everything, which can neither stop at the context nor spare the markers that we write ourselves.
"""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

BREAK = "\ufdd0"  # no character of any text. No token spans one, and it is not itself encoded


class Defuser:
    """Puts a `BREAK` inside each of some tokens, wherever a text spells one."""

    def __init__(self, tokens: Collection[str]) -> None:
        by_initial = groupby(sorted(token for token in tokens if len(token) > 1), lambda t: t[0])
        self._patterns = {
            initial: re.compile(
                f"{re.escape(initial)}(?={_tree([token[1:] for token in group], may_end=False)})"
            )
            for initial, group in by_initial
        }

    def defuse(self, value: Any) -> Any:
        if isinstance(value, str):
            for initial, pattern in self._patterns.items():  # a constant is far quicker to put in
                value = pattern.sub(initial.replace("\\", r"\\") + BREAK, value)
            return value
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(member) for key, member in value.items()}
        return list(map(self.defuse, value)) if isinstance(value, list) else value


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
    return "(?:" + "|".join(options + [r"\s{0,8}\Z"] * may_end) + ")"
