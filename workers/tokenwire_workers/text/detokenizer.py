"""Tokens to text, a token at a time, at a cost that doesn't grow with the reply."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from copy import copy
from functools import lru_cache, partial
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_REPLACEMENT = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    """The bytes that each token adds to a text."""

    def __init__(self, tokenizer: Any, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            self._decode = partial(backend.decode, skip_special_tokens=False)
        else:
            self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = special | set(tokenizer.all_special_ids) | set(eos_ids)
        self._size = max(tokenizer.get_vocab().values()) + 1
        self._alone = lru_cache(2**16)(self._decode_alone)
        self.neutral: int = tokenizer.encode("a", add_special_tokens=False)[-1]

    def is_hidden(self, token: int) -> bool:
        """Special tokens, and ids that only pad the model's vocabulary, have no text."""
        return token in self._hidden or token >= self._size

    def special_tokens(self) -> dict[int, str]:
        return {token: self._decode([token]) for token in self._hidden if token < self._size}

    def is_fragment(self, token: int) -> bool:
        return isinstance(self._alone(token), bytes)

    def piece(self, token: int, previous: int | None) -> bytes:
        """Spaces between words depend on the `previous` token, which must be no fragment."""
        alone = self._alone(token)
        if isinstance(alone, bytes):
            return alone
        if previous is None:
            return alone.encode()
        together: str = self._decode([previous, token])
        return together[len(self._alone(previous)) :].encode()

    def own_bytes(self, token: int) -> bytes:
        return self.piece(token, self.neutral) if token < self._size else b""

    def _decode_alone(self, token: int) -> str | bytes:
        """A token's text, or its raw bytes if it holds part of a character."""
        text: str = self._decode([token])
        if _REPLACEMENT in text:
            name = self._tokenizer.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, context: Sequence[int] = ()) -> None:
        """`context` is text that the reply continues, which decides about a leading space."""
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous: int | None = None
        for token in reversed(context):
            if not vocabulary.is_hidden(token):
                self._remember(token)
                break

    def add(self, token: int) -> str:
        if self._vocabulary.is_hidden(token):
            return ""
        piece = self._vocabulary.piece(token, self._previous)
        self._remember(token)
        return self._utf8.decode(piece)

    def preview(self, tokens: Sequence[int | None], hole: str) -> str:
        """What `tokens` would add, with `hole` for each None. Changes nothing."""
        ahead = copy(self)
        ahead._utf8 = copy(self._utf8)
        text = ""
        for token in tokens:
            if token is None:
                text += hole
                ahead._utf8.reset()  # the rest of a character may be in the hole
                ahead._previous = self._vocabulary.neutral
            else:
                text += ahead.add(token)
        return text + ahead.held

    @property
    def held(self) -> str:
        """What an unfinished character would read as if the reply ended here."""
        return self._utf8.getstate()[0].decode(errors="replace")

    def _remember(self, token: int) -> None:
        self._previous = self._vocabulary.neutral if self._vocabulary.is_fragment(token) else token


class StopFilter:
    """Lets text through up to the first stop string, and holds back what may become one."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops = sorted(set(stops))
        self._initials = {stop[0] for stop in stops}
        self.held = ""
        self.stopped = False
        self.is_set = bool(stops)

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.held + text
        self.held = ""
        if (end := self._first_stop(text)) is not None:
            self.stopped = True
            return text[:end]
        for start, character in enumerate(text):
            if character in self._initials and self._begins_a_stop(text[start:]):
                self.held = text[start:]
                return text[:start]
        return text

    def ending_with(self, text: str) -> str:
        """What is still to come out, if the reply ends with `text`."""
        if self.stopped:
            return ""
        return (self.held + text)[: self._first_stop(self.held + text) if text else None]

    def would_stop(self, text: str) -> bool:
        return self._first_stop(self.held + text) is not None

    def _first_stop(self, text: str) -> int | None:
        return min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
