"""Guesses a reply's next tokens with no second model, and learns how far to trust its guesses."""

from bisect import bisect_right
from itertools import cycle, islice

_MAX_GUESSED = 15
_FORCED = 0  # in place of a match's length, for tokens that a grammar forces
# The chance that a guess is right, by the length of its match, before the reply has shown its own.
_FIRST_CHANCES = {_FORCED: 0.98, 1: 0.2, 2: 0.4, 3: 0.55, 4: 0.7, 8: 0.9, 16: 0.95}
_LENGTHS = sorted(_FIRST_CHANCES)
_LEARNING_RATE = 0.1


class Proposer:
    """Proposes what a grammar forces, or else what followed the sequence's last tokens before."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that the search is `str.rfind`
        self._chances = dict(_FIRST_CHANCES)
        self._guesses: list[tuple[int, int]] = []  # a token, and the length of its match

    def guess(self, tokens: list[int], forced: list[int]) -> list[tuple[int, float]]:
        """Tokens to follow `tokens`, each with the chance that all up to it are right."""
        news = tokens[len(self._text) :]
        self._learn(news)
        self._text += "".join(map(chr, news))
        self._guesses = [(token, _FORCED) for token in forced[:_MAX_GUESSED]] or self._look_up()
        chance, rated = 1.0, []
        for token, length in self._guesses:
            chance *= self._chances[length]
            rated.append((token, chance))
        return rated

    def _learn(self, news: list[int]) -> None:
        """From guesses that were not run too, so that one which has backed off can come back."""
        for (guess, length), token in zip(self._guesses, news, strict=False):
            self._chances[length] += _LEARNING_RATE * ((guess == token) - self._chances[length])
            if guess != token:
                break

    def _look_up(self) -> list[tuple[int, int]]:
        """What follows the latest of the longest matches."""
        text, start, matched = self._text, 0, 0
        for length in _LENGTHS[1:]:
            found = text.rfind(text[-length:], 0, (start or len(text) - 1))
            if found < 0:
                break
            start, matched = found + length, length
        if not matched:
            return []
        # A match close to the end is a repetition, which would go round again.
        following = islice(cycle(text[start : start + _MAX_GUESSED]), _MAX_GUESSED)
        return [
            (ord(token), _LENGTHS[bisect_right(_LENGTHS, length) - 1])
            for length, token in enumerate(following, matched)
        ]
