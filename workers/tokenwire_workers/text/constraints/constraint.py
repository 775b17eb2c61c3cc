"""Follows one reply through its grammar."""

from collections.abc import Callable, Collection

import numpy as np
from llguidance import LLMatcher

from tokenwire.errors import TokenwireError
from tokenwire_workers.batch import Mask
from tokenwire_workers.text.parsing.form_parser import FormParser


class Constraint:
    """Bans the tokens that would leave a grammar, from the reply's first token to its last."""

    ends_reply = True
    is_broken = False  # by what the model wrote before it could be steered

    def __init__(self, matcher: LLMatcher, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._matcher: LLMatcher | None = matcher  # None while the model is free
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids

    def accept(self, token: int) -> None:
        if self._matcher:
            self._matcher.consume_token(token)

    def fits(self, token: int) -> bool:
        """Whether `token` may come next. Far cheaper than a mask."""
        if not self._matcher:
            return True
        if token in self._eos_ids:  # which `validate_tokens` refuses once the grammar has ended
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens() if self._matcher else []

    def banned(self) -> Mask | None:
        if not self._matcher:
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if self._matcher.is_error() or not allowed.any():
            reason = explain(self._matcher.get_error()) or "no token fits"
            message = f"the reply can't be continued within its grammar: {reason}"
            raise TokenwireError("constraint_violation", message)
        return ~allowed


class StrictCalls(Constraint):
    """Leaves the model free, except from the opening of a call to a strict tool to its end."""

    ends_reply = False

    def __init__(
        self,
        one_call: LLMatcher,
        vocab_size: int,
        eos_ids: Collection[int],
        parser: FormParser,
        strict: Collection[str],
        tokenize: Callable[[str], list[int]],
    ) -> None:
        """`parser` must be given each token first."""
        super().__init__(one_call, vocab_size, eos_ids)
        self._matcher = None
        self._one_call = one_call
        self._parser = parser
        self._strict = strict
        self._tokenize = tokenize

    def accept(self, token: int) -> None:
        super().accept(token)
        cue = self._parser.cue
        if cue and cue.tool is not None and cue.tool not in self._strict:
            self._matcher = None
        elif cue and not self._matcher:
            matcher = self._one_call.deep_copy()
            if matcher.consume_tokens(self._tokenize(cue.text)):
                self._matcher = matcher
            elif cue.tool:  # a loose opening is let by, but not loose arguments
                self.is_broken = True
        if self._matcher and self._matcher.is_accepting():
            self._matcher = None


def explain(error: str) -> str:
    """One line of llguidance's error. That of a regex has its reason on a later one."""
    first, *others = error.strip().split("\n")
    reason = next((line for line in others if line.startswith("error: ")), "")
    return first[:300] + reason.removeprefix("error:")[:200]
