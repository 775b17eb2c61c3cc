"""Text to token ids, at a cost that is bounded by the ids that can be used."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any

from tokenwire_workers.text.prompting.control_tokens import BREAK

_WINDOW = 2**14  # characters
_LONGEST_WHOLE = 2**20  # characters; more can fit a context, as runs of spaces do
# No token spans the end of a word. Failing one, a cut at least spares a control token.
_UP_TO_A_CUT = re.compile(r"(?s).*\w(?= )|.*\w(?=[\s。])|.+(?=[<\[])")
_CUT_REACH = 512  # characters before the end of a window in which to look for one
_CUT_ERROR = 16  # tokens that a cut between windows may add, at most


class BoundedTokenizer:
    """Measures a long text a window at a time, since whole it takes 170 bytes for each of its."""

    def __init__(self, tokenizer: Any, closing_id: int | None) -> None:
        self._tokenizer = tokenizer
        self._closing_id = closing_id
        # The first call resets the tokenizer's truncation, which is not safe across threads.
        self._line_break = self._encode(["\n"])[0]

    def encode(self, text: str, special_tokens: bool, most: int) -> list[int] | None:
        """The ids, which may be more than `most`; or None, if they are sure to be."""
        short = max(2 * most, _WINDOW)  # bytes
        if len(text[: short + 1].encode()) > short and self.exceeds([text], most):
            return None
        if len(text) > _LONGEST_WHOLE:
            return self.encode_in_windows(text, special_tokens)
        return self._whole(text, special_tokens)

    def exceeds(self, texts: list[str], most: int) -> bool:
        """Whether these are sure to make more than `most` tokens."""
        counts = (len(ids) - _CUT_ERROR for text in texts for ids in self._ids(_windows(text)))
        return any(total > most for total in accumulate(counts))

    def encode_in_windows(self, text: str, special_tokens: bool) -> list[int]:
        """For any length. A word that fills a window is cut, and may make other tokens."""
        windows = _windows(text)
        ids = self._whole(next(windows, ""), special_tokens)
        for window_ids in self._ids(windows):
            ids += window_ids
        return ids

    def _ids(self, windows: Iterator[str]) -> Iterator[list[int]]:
        """A huge text that fits a context is mostly one window again and again."""
        return map(lru_cache(1)(lambda window: self._after_breaks(window.split(BREAK))), windows)

    def _whole(self, text: str, special_tokens: bool) -> list[int]:
        first, *others = text.split(BREAK)
        return self._start(first, special_tokens) + self._after_breaks(others)

    def _start(self, text: str, special_tokens: bool) -> list[int]:
        ids = self._encode([text], special_tokens)[0]
        if special_tokens and ids[-1:] == [self._closing_id]:  # it belongs after the reply
            ids.pop()
        bos = self._tokenizer.bos_token_id
        doubled = (
            special_tokens
            and ids[:2] == [bos, bos]
            and ids.count(bos) > text.count(self._tokenizer.bos_token)
        )
        return ids[1:] if doubled else ids

    def _after_breaks(self, texts: list[str]) -> list[int]:
        """SentencePiece would begin each with a space, unless something stands before it."""
        ids: list[int] = []
        lead, texts = self._line_break, list(filter(None, texts))
        for text, led in zip(texts, self._encode(["\n" + text for text in texts]), strict=True):
            ids += led[len(lead) :] if led[: len(lead)] == lead else self._encode([text])[0]
        return ids

    def _encode(self, texts: list[str], special_tokens: bool = False) -> list[list[int]]:
        if not texts:
            return []
        encoded = self._tokenizer(
            texts, add_special_tokens=special_tokens, return_attention_mask=False, verbose=False
        )
        ids: list[list[int]] = encoded["input_ids"]
        return ids


def _windows(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _WINDOW
        if end < len(text) and (part := _UP_TO_A_CUT.match(text, end - _CUT_REACH, end)):
            end = part.end()
        yield text[start:end]
        start = end
