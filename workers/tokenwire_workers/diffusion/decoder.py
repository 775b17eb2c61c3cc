"""Masked-diffusion decoding. A step reads: schedule, forward, sample, commit."""

from collections import deque
from copy import copy
from dataclasses import dataclass, replace

import torch

from tokenwire.errors import SetupError, invalid
from tokenwire.request import Request
from tokenwire.settings import WorkerSettings
from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.diffusion.block import Block, Canvas
from tokenwire_workers.diffusion.checkpoint import DiffusionCheckpoint
from tokenwire_workers.diffusion.packed_network import PackedNetwork
from tokenwire_workers.diffusion.padded_network import PaddedNetwork
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.loading.hardware import Hardware
from tokenwire_workers.sampling import Sampler, sample
from tokenwire_workers.text.lineage import cannot_continue

_CPU_PASS_TOKENS = 1024
_GPU_PASS_TOKENS = 16384


@dataclass(eq=False)
class _State:
    """What the decoder holds for one generation."""

    generation: Generation
    sampler: Sampler
    block: Block
    last_step: int = 0


class DiffusionDecoder:
    """Unmasks each generation's block over several passes, and then gives it the tokens."""

    available = True
    name = "diffusion"

    def __init__(
        self, checkpoint: DiffusionCheckpoint, hardware: Hardware, settings: WorkerSettings
    ) -> None:
        self._checkpoint = checkpoint
        self._metadata = checkpoint.metadata
        self._family = checkpoint.family
        self._network = _choose_network(checkpoint, hardware, settings)
        self._threshold = settings.threshold
        budget = _CPU_PASS_TOKENS if hardware.is_cpu else _GPU_PASS_TOKENS
        self._budget = settings.pass_tokens or budget
        self._banned = torch.tensor(sorted(checkpoint.banned), device=hardware.device)
        self._states: dict[Generation, _State] = {}
        self._steps = 0
        self.tokens_computed = self.proposals_run = self.proposals_accepted = 0
        self.in_step: list[Generation] = []

    @property
    def page_use(self) -> tuple[int, int]:
        return self._network.page_use

    def check(self, request: Request) -> None:
        """Refuse what only a model that writes from left to right can do."""
        asked = {
            "json_schema": request.json_schema is not None,
            "regex": request.regex is not None,
            "grammar": request.grammar is not None,
            "tool_choice": request.must_call,
        }
        for name, is_asked in asked.items():
            if is_asked:
                raise invalid(f"{name}: a diffusion model can't be held to a grammar", name)
        if request.continue_from:
            raise cannot_continue("a diffusion model can't take up a block where it was cut")
        if request.echo and request.wants_logprobs:
            raise invalid("echo: a diffusion model has no logprobs for a prompt", "echo")

    def restore_counters(self, generation: Generation) -> None:
        """Go back to the last token. The passes of an unfinished block are made again."""
        logged = generation.last_token.get("nfe")
        generation.counters = {"nfe": logged} if logged else {}

    @torch.inference_mode()
    def step(self, generations: list[Generation]) -> None:
        self.in_step = generations
        scheduled = self._schedule([self._state_of(generation) for generation in generations])
        self.in_step = [state.generation for state in scheduled]
        logits = self._network.forward(list(scheduled.values()))
        logits.index_fill_(1, self._banned, -torch.inf)
        samplers = [sampler for state in scheduled for sampler in self._samplers(state)]
        samples = iter(sample(logits, samplers))
        for state, canvas in scheduled.items():
            self._commit(state, [next(samples) for _ in canvas.logit_positions])

    def forget(self, generation: Generation) -> None:
        self._states.pop(generation, None)
        self._network.release(generation)

    def _state_of(self, generation: Generation) -> _State:
        if generation not in self._states:
            defaults = self._metadata.sampling_defaults
            sampler = Sampler(generation.request, defaults, generation.prompt_ids)
            sampler.top_logprobs = sampler.top_logprobs or 0  # a draw's logprob is its confidence
            for token in generation.token_ids:
                sampler.accept(token)
            self.restore_counters(generation)
            self._states[generation] = _State(generation, sampler, self._open_block(generation))
        return self._states[generation]

    def _open_block(self, generation: Generation) -> Block:
        written, size = len(generation.token_ids), self._family.block_size
        # A block-causal model was trained with blocks that count from the start of the prompt.
        aligned = written + (len(generation.prompt_ids) if self._family.block_causal else 0)
        room = generation.max_tokens - written
        return Block(min(size - aligned % size, room), generation.eos_ids)

    def _schedule(self, states: list[_State]) -> dict[_State, Canvas]:
        """As many as the budget allows, those that have waited longest first."""
        self._steps += 1
        scheduled: dict[_State, Canvas] = {}
        room = self._budget
        for state in sorted(states, key=lambda state: state.last_step):
            canvas = self._canvas(state)
            room -= len(canvas.tokens) - self._network.cached(state.generation)
            if room < 0 and scheduled:
                break
            scheduled[state] = canvas
            state.last_step = self._steps
        return scheduled

    def _canvas(self, state: _State) -> Canvas:
        family, generation, mask = self._family, state.generation, self._checkpoint.mask_id
        tokens = generation.prompt_ids + generation.token_ids
        start = len(tokens)
        cells = state.block.cells
        tokens += [mask if c is None or c.token_id is None else c.token_id for c in cells]
        settled, end = 0, len(tokens) + family.look_ahead
        if family.block_causal:
            first = start - start % family.block_size
            end = first + family.block_size
            # With shifted logits, the token before the block speaks for the block's first.
            settled = max(0, first - family.shift_logits)
        elif not family.masked_lm:  # these models fit their answer to the number of masks
            end = min(end, len(generation.prompt_ids) + generation.max_tokens)
        tokens += [mask] * (min(end, self._metadata.context) - len(tokens))
        if self._metadata.closing_id is not None:
            tokens.append(self._metadata.closing_id)
        logit_positions = [start + hole - family.shift_logits for hole in state.block.holes]
        return Canvas(generation, tokens, logit_positions, settled)

    def _samplers(self, state: _State) -> list[Sampler]:
        """One for each hole. Its draw depends on the seed, the block, the pass and the position."""
        written, samplers = len(state.generation.token_ids), []
        for hole in state.block.holes:
            sampler = copy(state.sampler)
            sampler.seed = sampler.seed << 64 | written << 32 | state.block.passes
            sampler.position = hole
            samplers.append(sampler)
        return samplers

    def _commit(self, state: _State, samples: list[SampledToken]) -> None:
        generation, block, request = state.generation, state.block, state.generation.request
        if broken := next((sampled for sampled in samples if sampled.token_id is None), None):
            generation.add(broken)
            return
        for sampled in block.commit(samples, self._threshold):
            assert sampled.token_id is not None
            state.sampler.accept(sampled.token_id)
            self.tokens_computed += 1
        passes = generation.counters["nfe"] = generation.counters.get("nfe", 0) + 1
        if request.drafts:
            show_draft(generation, block.tokens, self._checkpoint.mask_id)
        longest = request.max_repetition_run
        repeats = longest is not None and block.has_run(longest, generation.token_ids)
        spent = passes == request.max_nfe
        stops = generation.text.would_stop([sampled.token_id for sampled in block.prefix])
        if block.holes and not (repeats or spent or stops):
            return
        is_overruled = _add(generation, block.prefix)
        if repeats or spent:
            generation.finish("repetition" if repeats else "max_nfe")
        state.block = self._open_block(generation)
        if is_overruled:  # its penalties count tokens that were dropped
            self.forget(generation)


def show_draft(generation: Generation, tokens: list[int | None], mask_id: int) -> None:
    """`tokens` follow the final ones, with None for a hole."""
    generation.outbox.emit_unlogged(
        "draft",
        text=generation.text.preview(tokens),
        token_ids=[mask_id if token is None else token for token in tokens],
        token_offset=len(generation.token_ids),
        **generation.counters,
    )


def _add(generation: Generation, drawn: list[SampledToken]) -> bool:
    """Add a block's tokens. If a thought is to end among them, write its end instead and say so."""
    rest, is_overruled = deque(drawn), False
    while not generation.finished:
        way_out = generation.text.way_out_of_thought()
        if rest and (not way_out or rest[0].token_id in way_out):
            sampled = rest.popleft()
        elif way_out and (rest or len(way_out) == 1):  # else the next block finishes a character
            sampled, is_overruled = SampledToken(way_out[0], 0.0), True
            rest.clear()
        else:
            break
        wants_logprobs = generation.request.wants_logprobs
        generation.add(sampled if wants_logprobs else replace(sampled, logprob=None))
    return is_overruled


def _choose_network(
    checkpoint: DiffusionCheckpoint, hardware: Hardware, settings: WorkerSettings
) -> PackedNetwork | PaddedNetwork:
    family, model = checkpoint.family, checkpoint.take_model()
    if family.masked_lm:
        return PaddedNetwork(model, hardware)
    block = family.block_size if family.block_causal else None
    name, context = checkpoint.metadata.name, checkpoint.metadata.context
    most_cached = hardware.max_batch * context if block and settings.block_cache else 0
    try:
        return PackedNetwork(model, hardware, block, most_cached)
    except Unsupported as reason:
        raise SetupError(f"can't run {name} as a diffusion model: {reason}") from None
