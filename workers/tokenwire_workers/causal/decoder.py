"""Left-to-right decoding. A step reads: schedule, propose, forward, sample.

A proposal is a guess at a later token, computed in the same pass. If the token that is then drawn
equals it, its logits are the next step's, and that step needs no pass. So proposals change only
when logits are computed: each token is still drawn, published and checked for a stop alone.

A grammar's mask is computed on another thread, beside the pass. A reply whose mask is late keeps
its logits, and sits out the steps until it is there. A prompt waits likewise before an image,
until the tower's thread has encoded it.
"""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tokenwire.bus import keys
from tokenwire.errors import TokenwireError
from tokenwire.request import Request
from tokenwire_workers.backends.interface import Backend
from tokenwire_workers.batch import Chunk, PlacedImage
from tokenwire_workers.causal.proposer import Proposer
from tokenwire_workers.causal.scheduler import Scheduler
from tokenwire_workers.causal.sequence import Sequence
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.engine.masks import MaskThreads
from tokenwire_workers.sampling import Sampler, sample, score
from tokenwire_workers.text.constraints.constraint import Choices
from tokenwire_workers.vision.reader import ImageReader

# A batch waits this long for each mask that has been quick so far, and for this many at most.
_GRACE_SECONDS, _MOST_GRACES = 0.001, 3
_IDLE_SECONDS = 0.01  # that a step waits with nobody else to serve, and so an arrival may wait
_IMAGES_AHEAD = 2  # of a prompt's, whose features are made or held at once


class _Proposal(NamedTuple):
    token: int
    logits: torch.Tensor  # for the token after it; valid until the next pass


@dataclass(eq=False)
class _State:
    """What the decoder holds for one generation."""

    generation: Generation
    sequence: Sequence
    sampler: Sampler
    proposer: Proposer = field(default_factory=Proposer)
    proposals: list[_Proposal] = field(default_factory=list)  # between steps, the first is accepted
    choices: Future[Choices] | None = None
    kept_logits: torch.Tensor | None = None  # while it sits out
    encoding: dict[PlacedImage, Future[torch.Tensor]] = field(default_factory=dict)

    @property
    def lacks_mask(self) -> bool:
        return self.choices is not None and not self.choices.done()


class CausalDecoder:
    """Gives each generation at most one token a step, from a back end's logits."""

    available = True

    def __init__(
        self,
        backend: Backend,
        defaults: dict[str, Any],
        prefill_budget: int,
        speculate: bool,
        images: ImageReader | None = None,
    ) -> None:
        self.name = backend.name
        self._backend = backend
        self._defaults = defaults
        self._images = images
        self._scheduler = Scheduler(backend.pages, prefill_budget, backend.rules, backend.release)
        self._proposal_rows = backend.rules.proposal_rows if speculate else 0
        self._masks = MaskThreads()
        self._states: dict[Generation, _State] = {}
        self.tokens_computed = self.proposals_run = self.proposals_accepted = 0
        self.in_step: list[Generation] = []

    @property
    def page_use(self) -> tuple[int, int]:
        """Of two pools, the fuller one's share, since either makes requests wait."""
        pages, recent = self._scheduler.pages, self._scheduler.recent.pool
        share = (recent.count - recent.free) * pages.count // max(1, recent.count)
        return max(pages.count - pages.free, share), pages.count

    def check(self, request: Request) -> None:
        """It honours every option."""

    def restore_counters(self, generation: Generation) -> None:
        """It keeps none."""

    def step(self, generations: list[Generation]) -> None:
        self.in_step = generations
        states = {state.sequence: state for state in map(self._state_of, generations)}
        for state in self._states.values():
            if state.sequence not in states:  # set aside while another is alone, and needs the room
                self._scheduler.evict(state.sequence)
                state.proposals.clear()
        for state in states.values():
            state.choices = state.generation.order_choices(self._masks)
        if ahead := [s for s in states.values() if s.proposals and s.kept_logits is None]:
            self._step_on_proposals(ahead)
            return
        scheduled = [(states[c.key], c) for c in self._scheduler.schedule(list(states))]  # type: ignore[index]
        for state in states.values():
            self._fetch_features(state)
        for state, _ in scheduled:  # one that sat out may have lost its pages, and starts over
            state.kept_logits = None
            state.proposals.clear()
        sitting_out = [state for state in states.values() if state.kept_logits is not None]
        self.in_step = [state.generation for state, _ in scheduled]
        if scheduled:
            self._step_on_model(scheduled)
        else:
            awaited: list[Future[Any]] = [s.choices for s in sitting_out if s.choices]
            awaited += [future for s in states.values() for future in s.encoding.values()]
            wait(awaited, _IDLE_SECONDS, FIRST_COMPLETED)
        self._step_on_kept_logits([state for state in sitting_out if not state.lacks_mask])

    def forget(self, generation: Generation) -> None:
        generation.cancel_choices()
        if state := self._states.pop(generation, None):
            self._scheduler.evict(state.sequence)
            for future in state.encoding.values():
                future.cancel()

    def _fetch_features(self, state: _State) -> None:
        """Only once it has its pages, since an image that lies in cached ones needs none."""
        sequence, encoding = state.sequence, state.encoding
        if not (self._images and sequence.pages):
            return
        for image in sequence.images:
            if image.end <= sequence.computed:
                image.features = None
        for image in sequence.images_ahead[:_IMAGES_AHEAD]:
            if image.features is None and image not in encoding:
                encoding[image] = self._images.encode(state.generation.claim, image.digest)
        for image in [image for image in encoding if encoding[image].done()]:
            try:
                image.features = encoding.pop(image).result()
            except TokenwireError as error:
                state.generation.fail(error)

    def _state_of(self, generation: Generation) -> _State:
        if generation not in self._states:
            sampler = Sampler(generation.request, self._defaults, generation.prompt_ids)
            for token in generation.token_ids:
                sampler.accept(token)
            tokens = generation.prompt_ids + generation.token_ids
            address = generation.claim.address
            tenant, owner = keys.tenant_of(address), keys.owner_of(address)
            scoring, images = generation.needs_prompt_scores, generation.images
            sequence = Sequence(tokens, tenant, owner, scoring, images)
            self._states[generation] = _State(generation, sequence, sampler)
        return self._states[generation]

    def _step_on_model(self, scheduled: list[tuple[_State, Chunk]]) -> None:
        proposed = self._add_proposals(scheduled)
        logits = self._backend.forward(proposed)

        row, rows, to_sample = 0, [], []
        for (state, chunk), longer in zip(scheduled, proposed, strict=True):
            # Not past the proposals: a page that holds a wrong one must never be offered for reuse.
            self._scheduler.advance(state.sequence, chunk)
            if state.sequence.scoring:
                self._score_prompt(state, chunk, logits[row : row + chunk.num_logits])
            row += chunk.num_logits
            if chunk.end == len(state.sequence.tokens) and not state.generation.finished:
                rows.append(row - 1)
                to_sample.append(state)
            for token in longer.tokens[len(chunk.tokens) :]:
                state.proposals.append(_Proposal(token, logits[row]))
                row += 1
            self.proposals_run += len(state.proposals)
        if to_sample:
            self._sample(logits if len(rows) == len(logits) else logits[rows], to_sample)

    def _step_on_proposals(self, states: list[_State]) -> None:
        """The others wait, since their pass would overwrite these logits."""
        self.in_step = [state.generation for state in states]
        for state in states:
            self._scheduler.advance_over_proposal(state.sequence)
        self._sample(torch.stack([state.proposals.pop(0).logits for state in states]), states)

    def _step_on_kept_logits(self, states: list[_State]) -> None:
        if rows := [state.kept_logits for state in states if state.kept_logits is not None]:
            self.in_step += [state.generation for state in states]
            for state in states:
                state.kept_logits = None
                if state.sequence.uncomputed:  # its proposals went with its pages
                    state.proposals.clear()
            self._sample(torch.stack(rows), states)

    def _await_quick_masks(self, states: list[_State]) -> None:
        late = [s for s in states if s.lacks_mask and not s.generation.has_slow_masks]
        if futures := [state.choices for state in late if state.choices]:
            grace = _GRACE_SECONDS * min(len(futures), _MOST_GRACES)
            wait(futures, grace if len(self._states) > 1 else _IDLE_SECONDS)

    def _add_proposals(self, scheduled: list[tuple[_State, Chunk]]) -> list[Chunk]:
        """Rows cost more as a step fills: a proposal's chance must beat the share that is full."""
        rows, chunks = sum(len(chunk.tokens) for _, chunk in scheduled), []
        if rows < self._proposal_rows:
            self._await_quick_masks([state for state, _ in scheduled])
        for state, chunk in scheduled:
            proposals = []
            for token, chance in self._guess(state) if rows < self._proposal_rows else ():
                if chance > rows / self._proposal_rows:
                    proposals.append(token)
                    rows += 1
            chunks.append(self._scheduler.extend(state.sequence, chunk, proposals))
        return chunks

    def _guess(self, state: _State) -> list[tuple[int, float]]:
        generation, sequence = state.generation, state.sequence
        if sequence.scoring or not sequence.decoding or state.lacks_mask:
            return []
        forced = (
            state.choices.result().forced if state.choices and not state.choices.exception() else []
        )
        room = generation.max_tokens - len(generation.token_ids) - 1
        return state.proposer.guess(sequence.tokens, forced)[:room]

    def _score_prompt(self, state: _State, chunk: Chunk, logits: torch.Tensor) -> None:
        generation = state.generation
        # One that lost its pages or its worker starts over, and has its first scores already.
        scored = max(0, generation.scored_tokens - chunk.start)
        following = state.sequence.tokens[chunk.start + 1 : chunk.end + 1]
        top = generation.request.top_logprobs
        generation.add_prompt_scores(
            score(logits[scored : len(following)], following[scored:], top), chunk.start + scored
        )
        # The last score comes with the last token but one, and a chunk may end there.
        state.sequence.scoring = generation.needs_prompt_scores

    def _sample(self, logits: torch.Tensor, states: list[_State]) -> None:
        self._await_quick_masks(states)
        if late := {row: state for row, state in enumerate(states) if state.lacks_mask}:
            for row, state in late.items():  # the next pass overwrites the back end's own
                state.kept_logits = logits[row].clone()
                state.proposals = [
                    _Proposal(token, after.clone()) for token, after in state.proposals
                ]
            if not (rows := [row for row in range(len(states)) if row not in late]):
                return
            logits, states = logits[rows], [states[row] for row in rows]
        masks = {row: state.generation.banned_tokens() for row, state in enumerate(states)}
        banned = {row: mask for row, mask in masks.items() if mask is not None}
        samples = sample(logits, [state.sampler for state in states], banned)
        for state, sampled in zip(states, samples, strict=True):
            if state.generation.finished:  # its grammar has come to a dead end
                continue
            if not state.generation.new_tokens:
                state.generation.outbox.record(cached_tokens=state.sequence.reused or 0)
            state.generation.add(sampled)
            if sampled.token_id is not None:
                state.sequence.tokens.append(sampled.token_id)
                state.sampler.accept(sampled.token_id)
            if state.proposals and state.proposals[0].token == sampled.token_id:
                self.proposals_accepted += 1
            else:
                state.proposals.clear()
        self.tokens_computed += len(states)
