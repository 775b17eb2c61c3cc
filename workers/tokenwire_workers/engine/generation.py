"""One generation on a worker: its tokens so far, and the conditions that stop it."""

import json
import logging
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from pydantic_core import to_json

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim, Update
from tokenwire.errors import TokenwireError
from tokenwire.logs import about
from tokenwire.protocol import FinishReason, Frame, Score
from tokenwire_workers.batch import Mask, PlacedImage, SampledToken
from tokenwire_workers.engine.checks import ReplyChecks
from tokenwire_workers.engine.masks import MaskThreads
from tokenwire_workers.engine.outbox import Outbox, reason_for
from tokenwire_workers.engine.scores import (
    PromptScores,
    check_prompt_scores,
    describe_score,
    inherited_scores,
)
from tokenwire_workers.text.constraints.constraint import Choices, Constraint
from tokenwire_workers.text.detokenizer import Detokenizer
from tokenwire_workers.text.lineage import cannot_continue
from tokenwire_workers.text.stream import TextStream

_NOT_FINITE = "the model's logits are not finite"

log = logging.getLogger(__name__)


class Generation:
    """Takes a decoder's tokens, passes them through `text` to `outbox`, and decides the end.

    It is built from the claim alone, so it goes on exactly where another worker's left off.
    """

    def __init__(
        self,
        claim: Claim,
        prompt_ids: list[int],
        text: TextStream,
        eos_ids: Collection[int],
        context: int,
        constraint: Constraint | None = None,
    ) -> None:
        self.claim = claim
        self.request = request = claim.request
        self.id = keys.id_of(claim.address)
        self.text = text
        self.outbox = Outbox(claim)
        self.prompt_ids = prompt_ids
        self.images: tuple[PlacedImage, ...] = ()  # in the prompt
        self.token_ids: list[int] = []
        self.last_token: dict[str, Any] = {}  # the fields of its event
        self.counters: dict[str, int] = {}  # the decoder's own, sent with each token and `done`
        self.finish_reason: FinishReason | None = None
        self.inherited = len(claim.origin.tokens) if claim.origin else 0  # of `token_ids`
        self.max_tokens = context - len(prompt_ids)  # with the inherited ones
        if request.max_tokens is not None:
            self.max_tokens = min(self.max_tokens, self.inherited + request.max_tokens)
        is_scored = request.echo and request.wants_logprobs
        if is_scored and not claim.events:
            check_prompt_scores(len(prompt_ids), request.top_logprobs)
        self._tokens_to_score = len(prompt_ids) if is_scored else 0
        self._prompt_scores = PromptScores(self.outbox, len(prompt_ids))
        self._grammar_ends_it = bool(constraint and constraint.ends_reply)
        self.eos_ids = () if request.ignore_eos and not self._grammar_ends_it else eos_ids
        self._constraint = constraint
        self._choices: Future[Choices] | None = None  # for the next token
        self._repeats = 0
        held_tools = constraint.held_tools if constraint else ()
        self.checks = ReplyChecks(request, keys.tenant_of(claim.address), held_tools)
        self._has_last_tail = False
        self._replay(claim.events)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def is_withheld(self) -> bool:
        """What is new is not to be published, until a finished value has passed its check."""
        return bool(self.checks.pending)

    @property
    def new_tokens(self) -> int:
        return len(self.token_ids) - self.inherited

    @property
    def needs_prompt_scores(self) -> bool:
        return self._prompt_scores.count < self._tokens_to_score

    @property
    def scored_tokens(self) -> int:
        """How many of the prompt's tokens have their scores, not counting the first."""
        return max(0, self._prompt_scores.count - 1)

    def start(self, weights: str) -> None:
        if self.outbox.seq == 0:
            count = len(self.prompt_ids) + self.inherited
            ids = to_json(self.prompt_ids).decode()
            echo = {"prompt": self._prompt_text()} if self.request.echo else {}
            self.outbox.emit("started", prompt_tokens=count, system_fingerprint=weights, **echo)
            self.outbox.record(prompt_tokens=count, prompt_ids=ids, weights=weights)
            self.outbox.record(**self.text.record)
        if self.claim.origin:
            self._inherit(self.claim.origin.tokens[len(self.token_ids) :])
        if self._is_full():
            self.finish("max_length")

    def add_prompt_scores(self, scores: list[SampledToken], start: int = 0) -> None:
        """Those of the prompt's tokens after the one at `start`, less any that it has already.

        Each takes time on the engine's thread, so give a hundred or so in a step.
        """
        scores = scores[self.scored_tokens - start :]
        if not self._prompt_scores.count:
            scores = [SampledToken(self.prompt_ids[0]), *scores]
        for each in scores:
            self._prompt_scores.add(self._score(each))
        if self._is_full():
            self.finish("max_length")

    @property
    def is_steered(self) -> bool:
        """Some tokens may not fit."""
        return bool(self._constraint or self.text.way_out_of_thought())

    @property
    def has_slow_masks(self) -> bool:
        return bool(self._constraint and self._constraint.is_slow)

    def order_choices(self, threads: MaskThreads) -> Future[Choices] | None:
        """Have the next token's mask computed, once. None if it needs none."""
        if not self._choices and self._constraint and self._constraint.is_steering:
            self._choices = threads.submit(keys.tenant_of(self.claim.address), self._constraint)
        return self._choices

    def cancel_choices(self) -> None:
        if self._choices and self._choices.cancel():
            self._choices = None

    def banned_tokens(self) -> Mask | None:
        """Blocks, unless they were ordered and are ready."""
        try:
            if self._choices:
                banned = self._choices.result().banned
            else:
                banned = self._constraint.banned() if self._constraint else None
        except TokenwireError as dead_end:
            self.fail(dead_end)
            return None
        if (ending := self.text.banned_by_thought()) is None:
            return banned
        if banned is not None:
            ending |= banned
        return banned if ending.all() else ending  # an answer may only look like a thought

    def fits(self, token: int) -> bool:
        """Whether `token` may come next."""
        way_out = self.text.way_out_of_thought()
        if token not in way_out and any(map(self._fits_constraint, way_out)):
            return False
        return self._fits_constraint(token)

    def add(self, sampled: SampledToken) -> None:
        if sampled.token_id is None:
            log.error(_NOT_FINITE, extra=about(self.id))
            self.fail(TokenwireError("engine_error", _NOT_FINITE))
            return
        fields = {"token_id": sampled.token_id, **self._accept(sampled.token_id)}
        if sampled.logprob is not None:
            fields |= self._score(sampled)
        self.last_token = fields | self.counters
        self.outbox.emit_token(self.last_token)
        self.checks.close_calls(self.text.closed_calls, self.outbox.seq)
        if self._constraint and self._constraint.is_broken:
            self.fail(TokenwireError("constraint_violation", "the model ended too early"))
        elif reason := self._stop_reason():
            self.finish(reason)

    def finish(self, reason: FinishReason) -> None:
        """The first reason stands."""
        if not self.finished:
            self.finish_reason = reason
            self.outbox.finish(reason)

    def fail(self, error: TokenwireError) -> None:
        self.finish_reason = reason_for(error)
        self.outbox.fail(error)

    def take_update(self) -> Update:
        """All that is new since the last call, unless it is withheld."""
        try:
            self._record_tail()
        except Exception:  # it would end the engine's loop, and every other reply with it
            log.exception("its held text can't be read", extra=about(self.id))
            self.fail(TokenwireError("engine_error", "the worker failed to read the reply"))
        if failure := self.checks.take_failure():
            seq, error = failure
            if seq < self.outbox.seq:  # whatever followed would make the call look finished
                del self.token_ids[seq - self.outbox.seq :]
                self.outbox.rewind(seq)
                self.outbox.record_tail({"text": ""} | self.counters)
            self.fail(error)
        return self.outbox.poll() if self.is_withheld else self.outbox.take()

    def _record_tail(self) -> None:
        if self._has_last_tail:
            return
        tail = self.text.tail(final=self.finished)
        self.outbox.record_tail(tail | self.counters)
        self._has_last_tail = self.finished
        if self.finish_reason in ("eos_token", "stop_sequence"):
            self.checks.close_reply(tail, self.outbox.seq)

    def _fits_constraint(self, token: int) -> bool:
        return not self._constraint or self._constraint.fits(token)

    def _inherit(self, tokens: list[dict[str, Any]]) -> None:
        """Log an earlier reply's tokens as this one's, without counting them as its work."""
        request = self.request
        if request.echo:
            raise cannot_continue("can't be combined with echo")
        for token in tokens:
            scores = inherited_scores(token, request)
            id, seq = token["token_id"], self.outbox.seq + 1
            if not self._fits_constraint(id):
                raise cannot_continue(f"this request's constraint rejects the token at seq {seq}")
            self.outbox.emit("token", token_id=id, **self._accept(id), **scores)
            self.checks.close_calls(self.text.closed_calls, seq)
            if reason := self._stop_reason():
                self.inherited = len(self.token_ids)
                self.outbox.record(prompt_tokens=len(self.prompt_ids) + self.inherited)
                self.finish(reason)
                self._record_tail()
                break
        if failure := self.checks.take_failure(wait=True):
            raise cannot_continue(f"at seq {failure[0]}, {failure[1].message}")

    def _stop_reason(self) -> FinishReason | None:
        """The stop conditions, checked after each token. The first that holds names the end."""
        if self.text.stopped or self._has_made_its_one_call():
            return "stop_sequence"
        if self.token_ids[-1] in self.eos_ids:
            return "eos_token"
        if self._repeats == self.request.max_repetition_run:
            return "repetition"
        if self._is_full():
            return "max_length"
        # A decoder that doesn't count its passes makes one for each token.
        if not self.counters and self.new_tokens == self.request.max_nfe:
            return "max_nfe"
        return None

    def _has_made_its_one_call(self) -> bool:
        if self.request.parallel_tool_calls or self._grammar_ends_it:
            return False
        return self.text.closed_calls > 0

    def _is_full(self) -> bool:
        return len(self.token_ids) >= self.max_tokens and not self.needs_prompt_scores

    def _replay(self, events: list[Frame]) -> None:
        if scores := [event for event in events if event.type == "prompt_scores"]:
            self._prompt_scores.replay(scores[-1])
        for event in events:
            if event.type == "token":
                self.last_token = json.loads(event)
                self._accept(self.last_token["token_id"])
        self.checks.skip_calls(self.text.closed_calls)

    def _accept(self, token: int) -> dict[str, Any]:
        """Advance by a new or a replayed token, and return its delta."""
        self._repeats = self._repeats + 1 if self.token_ids[-1:] == [token] else 1
        self.token_ids.append(token)
        self._choices = None
        delta = self.text.add(token)
        self.checks.add(delta)
        if self._constraint:
            self._constraint.accept(token)
        return delta

    def _score(self, sampled: SampledToken) -> Score:
        return describe_score(self.text.vocabulary, sampled, bool(self.request.top_logprobs))

    def _prompt_text(self) -> str:
        if isinstance(self.request.prompt, str):
            return self.request.prompt
        detokenizer = Detokenizer(self.text.vocabulary)
        return "".join(map(detokenizer.add, self.prompt_ids)) + detokenizer.held
