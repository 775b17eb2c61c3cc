"""One generation on an upstream engine: which call comes next, and what its tokens are worth.

The engine knows nothing of a grammar, so a constrained reply streams freely and each token is
checked here. The first that doesn't fit ends the call, and a *repair* draws that one token again.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from time import thread_time
from typing import Any

import numpy as np

from tokenwire.bus import keys
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.upstream.server import MOST_LISTED_TOKENS, Output, UpstreamCall

_MOST_REDRAWS = 8  # among all tokens but the refused, before only the commonest are allowed
_GREEDY_BELOW = 1e-5
# To check one token is far cheaper than a mask, but holds the GIL. So after a slow check, a reply
# goes by masks for a while, which are computed on another thread.
_SLOW_SECONDS = 0.001
_TOKENS_BY_MASK = 64


class Continuation:
    """Plans a generation's calls, and gives it those of their tokens that fit."""

    def __init__(self, generation: Generation, defaults: dict[str, Any]) -> None:
        self.generation = generation
        self._refused: list[int] = []  # at the next position
        self._pending: deque[SampledToken] = deque()  # drawn or forced, and yet to be added
        self._by_mask_until = 0
        self._knows_cache = bool(generation.new_tokens)
        request = generation.request
        self._call = UpstreamCall(
            token_ids=[],
            max_tokens=0,
            sampling=sampling_of(generation, defaults),
            seed=request.seed or 0,
            logit_bias={int(token): bias for token, bias in request.logit_bias.items()},
            top_logprobs=request.top_logprobs if request.wants_logprobs else None,
            ignore_eos=not generation.eos_ids,
            tenant=keys.tenant_of(generation.claim.address),
            reply=generation.claim.fence,
        )

    @property
    def has_tokens(self) -> bool:
        return bool(self._pending)

    @property
    def checks_by_mask(self) -> bool:
        return len(self.generation.token_ids) < self._by_mask_until

    def next_call(self, forced: Sequence[int] = ()) -> UpstreamCall | None:
        """None if the grammar has ended the reply, or leaves no choice about its next tokens."""
        generation = self.generation
        banned = generation.banned_tokens()
        if generation.finished:
            return None
        allowed = np.empty(0, int) if banned is None else np.flatnonzero(~banned)
        if len(allowed) == 1 and self._call.top_logprobs is None:
            self._add(SampledToken(int(allowed[0])))
            self._pending += map(SampledToken, forced[1:])
            return None
        call = replace(
            self._call,
            token_ids=generation.prompt_ids + generation.token_ids,
            max_tokens=generation.max_tokens - len(generation.token_ids),
        )
        if not self._refused:
            return replace(
                call, needs_early_count=not self._knows_cache and _may_be_cut(generation)
            )
        fitting = frozenset(allowed[:MOST_LISTED_TOKENS].tolist())
        repair = replace(call, max_tokens=1, refusals=len(self._refused))
        if len(allowed) > MOST_LISTED_TOKENS and len(self._refused) < _MOST_REDRAWS:
            return replace(repair, banned=tuple(self._refused), fitting=fitting)
        return replace(repair, allowed=fitting)

    def take(self, output: Output) -> None:
        generation = self.generation
        if output.prompt_scores is not None:
            generation.add_prompt_scores(output.prompt_scores, output.scores_before)
        if output.cached_tokens is not None and not self._knows_cache:
            cached = min(output.cached_tokens, len(generation.prompt_ids) + generation.inherited)
            generation.outbox.record(cached_tokens=cached)
            self._knows_cache = True
        self._pending += output.tokens

    def add_token(self) -> bool:
        """Add the next pending token if it fits, and say whether it did."""
        sampled = self._pending.popleft()
        assert sampled.token_id is not None
        if self.generation.is_steered and not self._fits(sampled.token_id):
            self._refused.append(sampled.token_id)
            self._pending.clear()
            return False
        self._add(sampled)
        return True

    def _fits(self, token: int) -> bool:
        generation, began = self.generation, thread_time()
        if self.checks_by_mask:
            banned = generation.banned_tokens()
            fits = not generation.finished and (banned is None or not banned[token])
        else:
            fits = generation.fits(token)
        if thread_time() - began > _SLOW_SECONDS:
            self._by_mask_until = len(generation.token_ids) + _TOKENS_BY_MASK
        return fits

    def end_call(self) -> None:
        self._pending.clear()
        # A later call finds in the cache what this one has put there.
        self._knows_cache = True

    @property
    def progress(self) -> tuple[int, int, bool]:
        """Changes whenever a call has been of use."""
        generation = self.generation
        refusals = min(len(self._refused), _MOST_REDRAWS)
        return len(generation.token_ids), refusals, generation.needs_prompt_scores

    def _add(self, sampled: SampledToken) -> None:
        self._refused = []
        self.generation.add(sampled)


def _may_be_cut(generation: Generation) -> bool:
    """Whether the request has a reason, which the engine doesn't know, to drop a call."""
    request = generation.request
    limits = (request.thinking_budget, request.max_nfe, request.max_repetition_run)
    is_steered = request.needs_grammar or not request.parallel_tool_calls
    return generation.text.has_stops or is_steered or any(each is not None for each in limits)


def sampling_of(generation: Generation, defaults: dict[str, Any]) -> dict[str, Any]:
    request = generation.request
    options = defaults | request.model_dump(include=set(defaults), exclude_none=True)
    options |= request.model_dump(include={"presence_penalty", "frequency_penalty"})
    if options["temperature"] < _GREEDY_BELOW or options["top_p"] == 0:
        options |= {"temperature": 0, "top_p": 1}  # vLLM refuses a top_p of 0
    return options | {"top_k": max(0, options["top_k"])}
