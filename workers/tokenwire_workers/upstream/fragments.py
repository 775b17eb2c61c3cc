"""Finds the tokens that spell a character's first bytes, whose ids llama-server withholds."""

from collections.abc import Iterator
from itertools import islice

from tokenwire_workers.text.vocabulary import Vocabulary

_MOST_SPELLINGS = 64


class Fragments:
    """The tokens of a vocabulary that hold part of a character."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        visible = (token for token in range(vocab_size) if not vocabulary.is_hidden(token))
        self.ids = frozenset(filter(vocabulary.is_fragment, visible))
        self._by_bytes = {vocabulary.own_bytes(token): token for token in self.ids}
        self._longest = max(map(len, self._by_bytes), default=0)

    def spellings(self, data: bytes, count: int) -> list[list[int]]:
        """The ways to write `data` in `count` tokens, each of which ends inside a character."""
        return list(islice(self._spell(data, 0, count), _MOST_SPELLINGS))

    def _spell(self, data: bytes, start: int, count: int) -> Iterator[list[int]]:
        if count == 0:
            if start == len(data):
                yield []
            return
        for end in range(start + 1, min(len(data), start + self._longest) + 1):
            token = self._by_bytes.get(data[start:end])
            if token is not None and (end == len(data) or _continues_character(data[end])):
                yield from ([token, *rest] for rest in self._spell(data, end, count - 1))


def _continues_character(byte: int) -> bool:
    return byte & 0b1100_0000 == 0b1000_0000
