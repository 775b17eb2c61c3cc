"""Masked-diffusion decoding. A step reads: schedule, forward, draw, commit."""

from copy import copy
from dataclasses import dataclass, replace

import torch

from tokenwire.errors import SetupError, invalid
from tokenwire.request import Request
from tokenwire.settings import WorkerSettings
from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.diffusion.block import Block
from tokenwire_workers.diffusion.checkpoint import DiffusionCheckpoint
from tokenwire_workers.diffusion.network import Canvas, Network
from tokenwire_workers.diffusion.packed_network import PackedNetwork
from tokenwire_workers.diffusion.padded_network import PaddedNetwork
from tokenwire_workers.engine.generation import Reply
from tokenwire_workers.loading.hardware import Hardware
from tokenwire_workers.sampling import SampledToken, Sampler, sample

_CPU_PASS_TOKENS = 1024
_GPU_PASS_TOKENS = 16384


@dataclass(eq=False)
class _Run:
    reply: Reply
    sampler: Sampler
    block: Block
    last_step: int = 0


class DiffusionDecoder:
    name = "diffusion"

    def __init__(
        self, checkpoint: DiffusionCheckpoint, hardware: Hardware, settings: WorkerSettings
    ) -> None:
        self._checkpoint = checkpoint
        self._family = checkpoint.family
        self._network = _choose_network(checkpoint, hardware, settings)
        self._threshold = settings.threshold
        budget = _CPU_PASS_TOKENS if hardware.is_cpu else _GPU_PASS_TOKENS
        self._budget = settings.pass_tokens or budget
        self._banned = torch.tensor(sorted(checkpoint.banned), device=hardware.device)
        self._runs: dict[Reply, _Run] = {}
        self._steps = 0
        self.tokens_computed = 0
        self.in_step: list[Reply] = []

    @property
    def page_use(self) -> tuple[int, int]:
        return self._network.page_use

    @staticmethod
    def check(request: Request) -> None:
        """Refuse what only a model that writes from left to right can do."""
        asked = {
            "json_schema": request.json_schema is not None,
            "regex": request.regex is not None,
            "grammar": request.grammar is not None,
            "tool_choice": request.must_call,
        }
        for name in filter(asked.get, asked):
            raise invalid(f"{name}: a diffusion model can't be held to a grammar", name)
        if request.echo and request.wants_logprobs:
            raise invalid("echo: a diffusion model has no logprobs for a prompt", "echo")

    @torch.inference_mode()
    def step(self, replies: list[Reply]) -> None:
        self.in_step = replies
        scheduled = self._schedule([self._run_of(reply) for reply in replies])
        self.in_step = [run.reply for run in scheduled]
        logits = self._network.forward(list(scheduled.values()))
        logits.index_fill_(1, self._banned, -torch.inf)
        draws = iter(sample(logits, [each for run in scheduled for each in self._samplers(run)]))
        for run, canvas in scheduled.items():
            self._commit(run, [next(draws) for _ in canvas.wanted])

    def forget(self, reply: Reply) -> None:
        self._runs.pop(reply, None)
        self._network.release(reply)

    def _run_of(self, reply: Reply) -> _Run:
        if reply not in self._runs:
            sampler = Sampler(reply.request, self._checkpoint.sampling_defaults, reply.prompt_ids)
            sampler.top_logprobs = sampler.top_logprobs or 0  # a draw's logprob is its confidence
            for token in reply.token_ids:
                sampler.accept(token)
            reply.nfe = reply.logged_nfe  # the passes of an unfinished block are made again
            self._runs[reply] = _Run(reply, sampler, self._open_block(reply))
        return self._runs[reply]

    def _open_block(self, reply: Reply) -> Block:
        written, size = len(reply.token_ids), self._family.block_size
        # A block-causal model was trained with blocks that count from the start of the prompt.
        aligned = written + len(reply.prompt_ids) * self._family.block_causal
        return Block(min(size - aligned % size, reply.max_tokens - written), reply.eos_ids)

    def _schedule(self, runs: list[_Run]) -> dict[_Run, Canvas]:
        """As many as the budget allows, those that have waited longest first."""
        self._steps += 1
        scheduled: dict[_Run, Canvas] = {}
        room = self._budget
        for run in sorted(runs, key=lambda run: run.last_step):
            canvas = self._canvas(run)
            room -= len(canvas.tokens) - self._network.cached(run.reply)
            if room < 0 and scheduled:
                break
            scheduled[run], run.last_step = canvas, self._steps
        return scheduled

    def _canvas(self, run: _Run) -> Canvas:
        family, reply, mask = self._family, run.reply, self._checkpoint.mask_id
        tokens = reply.prompt_ids + reply.token_ids
        start = len(tokens)
        tokens += [mask if c is None or c.token_id is None else c.token_id for c in run.block.cells]
        settled = 0
        if family.block_causal:
            first = start - start % family.block_size
            end = first + family.block_size
            # With shifted logits, the token before the block speaks for the block's first.
            settled = max(0, first - family.shift_logits)
        elif family.masked_lm:
            end = len(tokens) + family.look_ahead
        else:  # these models fit their answer to the number of masks
            end = min(len(tokens) + family.look_ahead, len(reply.prompt_ids) + reply.max_tokens)
        tokens += [mask] * (min(end, self._checkpoint.context) - len(tokens))
        if self._checkpoint.closing_id is not None:
            tokens.append(self._checkpoint.closing_id)
        wanted = [start + hole - family.shift_logits for hole in run.block.holes]
        return Canvas(reply, tokens, wanted, settled)

    def _samplers(self, run: _Run) -> list[Sampler]:
        """One for each hole. Its draw depends on the seed, the block, the pass and the position."""
        samplers = []
        for hole in run.block.holes:
            sampler = copy(run.sampler)
            sampler.seed = sampler.seed << 64 | len(run.reply.token_ids) << 32 | run.block.passes
            sampler.position = hole
            samplers.append(sampler)
        return samplers

    def _commit(self, run: _Run, draws: list[SampledToken]) -> None:
        reply, block, request = run.reply, run.block, run.reply.request
        if broken := next((drawn for drawn in draws if drawn.token_id is None), None):
            reply.add(broken)
            return
        for drawn in block.commit(draws, self._threshold):
            assert drawn.token_id is not None
            run.sampler.accept(drawn.token_id)
            self.tokens_computed += 1
        reply.nfe += 1
        if request.drafts:
            reply.show_draft(block.tokens, self._checkpoint.mask_id)
        longest = request.max_repetition_run
        repeats = longest is not None and block.has_run(longest, reply.token_ids)
        spent = reply.nfe == request.max_nfe
        stops = reply.would_stop([drawn.token_id for drawn in block.prefix])
        if block.holes and not (repeats or spent or stops):
            return
        for drawn in block.prefix:
            if not reply.finished:
                reply.add(drawn if request.wants_logprobs else replace(drawn, logprob=None))
        if repeats or spent:
            reply.finish("repetition" if repeats else "max_nfe")
        run.block = self._open_block(reply)


def _choose_network(
    checkpoint: DiffusionCheckpoint, hardware: Hardware, settings: WorkerSettings
) -> Network:
    family, model = checkpoint.family, checkpoint.take_model()
    if family.masked_lm:
        return PaddedNetwork(model, hardware)
    block = family.block_size if family.block_causal else None
    most_cached = hardware.max_batch * checkpoint.context if block and settings.block_cache else 0
    try:
        return PackedNetwork(model, hardware, block, most_cached)
    except Unsupported as reason:
        raise SetupError(f"can't run {checkpoint.name} as a diffusion model: {reason}") from None
