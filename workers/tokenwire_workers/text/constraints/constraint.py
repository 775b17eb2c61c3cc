"""Follows one reply through its grammar."""

import re
from collections.abc import Callable, Collection
from itertools import takewhile
from time import thread_time
from typing import NamedTuple, TypeVar

import numpy as np
from llguidance import LLMatcher

from tokenwire.errors import TokenwireError
from tokenwire_workers.batch import Mask
from tokenwire_workers.text.parsing.form_parser import FormParser

# llguidance's limits count items, but in an ambiguous grammar one item can take any time. So a
# reply also has an allowance of processor time, of which it can save up a little.
_SECONDS_PER_TOKEN = 0.05
_SPARE_SECONDS = 0.5
_SLOW_SECONDS = 0.002  # for a mask, on a moving average
_MOST_FORCED = 32  # tokens that are given at a time
_TOO_COSTLY = "the grammar is too costly to follow"
_LIMIT_REACHED = re.compile("Too many items|Current row has|lexer error: too many")
_T = TypeVar("_T")


class Choices(NamedTuple):
    """What a grammar says of a reply's next tokens."""

    banned: Mask | None
    forced: list[int]


class Constraint:
    """Bans the tokens that would leave a grammar, from the reply's first token to its last."""

    ends_reply = True
    is_broken = False  # by an end token that could not be steered
    held_tools: Collection[str] = ()  # those whose whole schema it was made from

    def __init__(self, matcher: LLMatcher, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._matcher: LLMatcher | None = matcher  # None while the model is free
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._spare_seconds = _SPARE_SECONDS
        self._mask_seconds = 0.0
        self._unread: int | None = None  # the last token, until the matcher is next asked

    @property
    def is_steering(self) -> bool:
        return self._matcher is not None

    @property
    def is_slow(self) -> bool:
        return self._mask_seconds > _SLOW_SECONDS

    def accept(self, token: int) -> None:
        """To read a token can be slow too, so that is left to the thread which asks next."""
        self._catch_up()
        if self._spare_seconds > 0:
            self._spare_seconds = min(self._spare_seconds + _SECONDS_PER_TOKEN, _SPARE_SECONDS)
        if self._matcher:
            self._unread = token
            if self.ends_reply and token in self._eos_ids:
                self._catch_up()
                self.is_broken |= not self._matcher.is_accepting()

    def choices(self) -> Choices:
        """The mask lets go of the GIL, and leaves little for `forced` to do, which holds it."""
        spare = self._spare_seconds
        banned = self.banned()
        has_one_choice = banned is not None and np.count_nonzero(banned) == len(banned) - 1
        forced = self.forced() if has_one_choice and not self.is_slow else []
        self._mask_seconds += (spare - self._spare_seconds - self._mask_seconds) / 4
        return Choices(banned, forced)

    def fits(self, token: int) -> bool:
        """Whether `token` may come next. Far cheaper than a mask."""
        if not self._matcher:
            return True
        self._catch_up()
        if self._spare_seconds <= 0:  # `banned` is asked next, and says why
            return False
        if token in self._eos_ids:  # which `validate_tokens` refuses once the grammar has ended
            return self._timed(_may_end, self._matcher, token)
        return self._timed(self._matcher.validate_tokens, [token]) == 1

    def forced(self) -> list[int]:
        """The first few of the tokens that the grammar leaves no choice about."""
        self._catch_up()
        if not self._matcher or self._spare_seconds <= 0:
            return []
        tokens = self._timed(self._matcher.compute_ff_tokens)[:_MOST_FORCED]
        return list(takewhile(lambda token: token not in self._eos_ids, tokens))

    def banned(self) -> Mask | None:
        if not self._matcher:
            return None
        self._catch_up()
        if self._spare_seconds <= 0:
            raise _dead_end(f"{_TOO_COSTLY}: over {_SECONDS_PER_TOKEN * 1000:.0f} ms a token")
        bits = np.frombuffer(self._timed(self._matcher.compute_bitmask), np.uint8)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        for token in self._eos_ids:  # a grammar can name one in its middle, which would cut it
            if token < len(allowed) and allowed[token]:
                allowed[token] = self._timed(_may_end, self._matcher, token)
        if self._matcher.is_error() or not allowed.any():
            raise _dead_end(explain(self._matcher.get_error()) or "no token fits")
        return ~allowed

    def _catch_up(self) -> None:
        if self._matcher and self._unread is not None:
            token, self._unread = self._unread, None
            self._timed(self._matcher.consume_token, token)

    def _timed(self, work: Callable[..., _T], *arguments: object) -> _T:
        began = thread_time()
        result = work(*arguments)
        self._spare_seconds -= thread_time() - began
        return result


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
        self._catch_up()
        cue = self._parser.cue
        if cue and cue.tool is not None and cue.tool not in self._strict:
            self._matcher = None
        elif cue and not self._matcher:
            matcher = self._one_call.deep_copy()
            # A call that has begun in another way goes on freely, and is only checked.
            if self._timed(matcher.consume_tokens, self._tokenize(cue.text)):
                self._matcher = matcher
        if self._matcher and self._matcher.is_accepting():
            self._matcher = None


def _may_end(matcher: LLMatcher, eos_id: int) -> bool:
    """Whether the reply is whole, or lacks only this end token, which its grammar names."""
    if matcher.is_accepting():
        return True
    ended = matcher.deep_copy()
    return ended.consume_token(eos_id) and ended.is_accepting()


def _dead_end(reason: str) -> TokenwireError:
    message = f"the reply can't be continued within its grammar: {reason}"
    return TokenwireError("constraint_violation", message)


def explain(error: str) -> str:
    """One line of llguidance's error. That of a regex has its reason on a later one."""
    first, *others = error.strip().split("\n")
    if _LIMIT_REACHED.search(first):
        first = f"{_TOO_COSTLY}: {first}"
    reason = next((line for line in others if line.startswith("error: ")), "")
    return first[:300] + reason.removeprefix("error:")[:200]
