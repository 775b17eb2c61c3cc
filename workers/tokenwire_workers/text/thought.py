"""Ends a reply's thinking when its budget is spent, or when a client has asked for that."""

import codecs
from collections.abc import Sequence

from tokenwire.bus.messages import Claim
from tokenwire_workers.text.parsing.parser import Parser
from tokenwire_workers.text.vocabulary import Vocabulary


class Thought:
    """Follows one reply's thinking. It goes by the tokens alone, so a move changes nothing."""

    def __init__(
        self,
        parser: Parser,
        vocabulary: Vocabulary,
        endings: Sequence[list[int]],
        claim: Claim,
        vocab_size: int,
    ) -> None:
        """`endings` close the first thought, the second and so on. The last serves for the rest."""
        self.vocab_size = vocab_size
        self._parser = parser
        self._vocabulary = vocabulary
        self._endings = list(endings)
        self._budget = claim.request.thinking_budget
        self._hurried = claim.end_thinking
        self._spent = 0
        self._written = 0  # tokens of the ending, whether the model chose them or not
        self._has_just_ended = False  # which a declared form's parser may see a token later

    def accept(self, token: int) -> None:
        """The parser must be given the token after this."""
        ending, is_thinking = self._endings[0], self._parser.is_thinking
        self._spent += is_thinking
        if self._written and token == ending[self._written]:
            self._written += 1
        else:
            self._written = int(is_thinking and token == ending[0])
        self._has_just_ended = self._written == len(ending)
        if self._has_just_ended:
            self._written, self._endings = 0, self._endings[1:] or self._endings

    def way_out(self, unfinished: bytes) -> list[int]:
        """The only tokens that may come next, if it is to end. A character is finished first."""
        is_spent = self._budget is not None and self._spent >= self._budget
        is_due = is_spent or self._hurried.is_set()
        if not is_due or self._has_just_ended or not (self._written or self._parser.is_thinking):
            return []
        rests = self._vocabulary.character_rests if unfinished else {}
        finishing = [token for token, rest in rests.items() if _is_utf8(unfinished + rest)]
        return finishing or [self._endings[0][self._written]]


def _is_utf8(start: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return True
