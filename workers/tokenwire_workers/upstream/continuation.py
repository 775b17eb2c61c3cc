"""One generation on an upstream engine: which call comes next, and what its tokens are worth.

The engine knows nothing of a grammar, so a constrained reply streams freely and each token is
checked here. The first that doesn't fit ends the call, and a *repair* draws that one token again.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tokenwire.bus import keys
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.upstream.server import MOST_LISTED_TOKENS, Call, Output

_MOST_REDRAWS = 8  # among all tokens but the refused, before only the commonest are allowed
_GREEDY_BELOW = 1e-5


class Continuation:
    """Plans a generation's calls, and gives it those of their tokens that fit."""

    def __init__(self, generation: Generation, defaults: dict[str, Any]) -> None:
        self.generation = generation
        self._refused: list[int] = []  # at the next position
        self._knows_cache = bool(generation.token_ids)
        request = generation.request
        self._call = Call(
            token_ids=[],
            max_tokens=0,
            sampling=_sampling(generation, defaults),
            seed=request.seed or 0,
            logit_bias={int(token): bias for token, bias in request.logit_bias.items()},
            top_logprobs=request.top_logprobs if request.wants_logprobs else None,
            ignore_eos=not generation.eos_ids,
            tenant=keys.tenant_of(generation.claim.address),
        )

    def next_call(self) -> Call | None:
        """None if the generation has ended, as it can on tokens that needed no call."""
        generation = self.generation
        allowed = self._add_forced_tokens()
        if generation.finished:
            return None
        call = replace(
            self._call,
            token_ids=generation.prompt_ids + generation.token_ids,
            max_tokens=generation.max_tokens - len(generation.token_ids),
        )
        if not self._refused:
            return call
        repair = replace(call, max_tokens=1, refusals=len(self._refused))
        if len(allowed) > MOST_LISTED_TOKENS and len(self._refused) < _MOST_REDRAWS:
            return replace(repair, banned=tuple(self._refused))
        return replace(repair, allowed=frozenset(allowed[:MOST_LISTED_TOKENS]))

    def take(self, output: Output) -> bool:
        """Whether the call may go on."""
        generation = self.generation
        if output.prompt_scores is not None:
            generation.add_prompt_scores(output.prompt_scores)
        if output.cached_tokens is not None and not self._knows_cache:
            cached = min(output.cached_tokens, len(generation.prompt_ids))
            generation.outbox.record(cached_tokens=cached)
            self._knows_cache = True
        for sampled in output.tokens:
            assert sampled.token_id is not None
            if not generation.fits(sampled.token_id):
                self._refused.append(sampled.token_id)
                return False
            self._add(sampled)
            if generation.finished:
                break
        return not generation.finished

    def end_call(self) -> None:
        # A later call finds in the cache what this one has put there.
        self._knows_cache = True

    @property
    def progress(self) -> tuple[int, int, bool]:
        """Changes whenever a call has been of use."""
        generation = self.generation
        refusals = min(len(self._refused), _MOST_REDRAWS)
        return len(generation.token_ids), refusals, generation.needs_prompt_scores

    def _add_forced_tokens(self) -> list[int]:
        """Add what the grammar leaves no choice about. Returns the ids that it then allows."""
        generation = self.generation
        may_skip_engine = self._call.top_logprobs is None
        while not generation.finished:
            forced = generation.forced_tokens() if may_skip_engine else []
            if not forced:
                banned = generation.banned_tokens()
                allowed: list[int] = [] if banned is None else np.flatnonzero(~banned).tolist()
                if len(allowed) != 1 or not may_skip_engine:
                    return allowed
                forced = allowed
            for token in forced:
                if not generation.finished:
                    self._add(SampledToken(token))
        return []

    def _add(self, sampled: SampledToken) -> None:
        self._refused = []
        self.generation.add(sampled)


def _sampling(generation: Generation, defaults: dict[str, Any]) -> dict[str, Any]:
    request = generation.request
    options = defaults | request.model_dump(include=set(defaults), exclude_none=True)
    options |= request.model_dump(include={"presence_penalty", "frequency_penalty"})
    if options["temperature"] < _GREEDY_BELOW or options["top_p"] == 0:
        options |= {"temperature": 0, "top_p": 1}  # vLLM refuses a top_p of 0
    return options | {"top_k": max(0, options["top_k"])}
