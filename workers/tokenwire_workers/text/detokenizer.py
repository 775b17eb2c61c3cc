"""Tokens to text, a token at a time, at a cost that doesn't grow with the reply."""

import codecs
from collections.abc import Sequence
from copy import copy

from tokenwire_workers.text.vocabulary import Vocabulary


class Detokenizer:
    """Gives each token's text, and holds back the bytes of an unfinished character."""

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int] = ()) -> None:
        """`context` is text that the reply continues, which decides about a leading space."""
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous: int | None = None
        for token in reversed(context):
            if not vocabulary.is_hidden(token):
                self._set_previous(token)
                break

    def add(self, token: int) -> str:
        if self._vocabulary.is_hidden(token):
            return ""
        piece = self._vocabulary.piece(token, self._previous)
        self._set_previous(token)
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
                ahead._previous = self._vocabulary.neutral_id
            else:
                text += ahead.add(token)
        return text + ahead.held

    @property
    def unfinished(self) -> bytes:
        """The first bytes of a character whose rest is still to come."""
        return self._utf8.getstate()[0]

    @property
    def held(self) -> str:
        """What an unfinished character would read as if the reply ended here."""
        return self.unfinished.decode(errors="replace")

    def _set_previous(self, token: int) -> None:
        self._previous = (
            self._vocabulary.neutral_id if self._vocabulary.is_fragment(token) else token
        )
