"""Left-to-right decoding. A step reads: schedule, forward, sample."""

from dataclasses import dataclass, field
from typing import Any

import torch

from tokenwire.bus import keys
from tokenwire_workers.backends.interface import Backend, Chunk
from tokenwire_workers.causal.scheduler import Scheduler, Sequence
from tokenwire_workers.engine.generation import Reply
from tokenwire_workers.sampling import SampledToken, Sampler, sample, score


@dataclass(eq=False)
class _Run:
    reply: Reply
    sequence: Sequence
    sampler: Sampler
    prompt_scores: list[SampledToken] = field(default_factory=list)


class CausalDecoder:
    def __init__(self, backend: Backend, defaults: dict[str, Any], prefill_budget: int) -> None:
        self.name = backend.name
        self._backend = backend
        self._defaults = defaults
        self._scheduler = Scheduler(backend.pages, prefill_budget)
        self._runs: dict[Reply, _Run] = {}
        self.tokens_computed = 0
        self.in_step: list[Reply] = []

    @property
    def page_use(self) -> tuple[int, int]:
        pages = self._scheduler.pages
        return pages.count - pages.free, pages.count

    def step(self, replies: list[Reply]) -> None:
        self.in_step = replies
        runs = {run.sequence: run for run in map(self._run_of, replies)}
        for sequence in [run.sequence for run in self._runs.values()]:
            if sequence not in runs:  # set aside while another runs alone, which needs the room
                self._scheduler.evict(sequence)
        chunks = self._scheduler.schedule(list(runs))
        scheduled = [(runs[chunk.key], chunk) for chunk in chunks]  # type: ignore[index]
        self.in_step = [run.reply for run, _ in scheduled]
        logits = self._backend.forward(chunks)

        row, rows, due = 0, [], []
        for run, chunk in scheduled:
            self._scheduler.advance(run.sequence, chunk)
            if run.sequence.scoring:
                self._score_prompt(run, chunk, logits[row : row + chunk.wanted])
            row += chunk.wanted
            if chunk.end == len(run.sequence.tokens) and not run.reply.finished:
                rows.append(row - 1)
                due.append(run)
        if due:
            self._sample(logits if len(rows) == len(logits) else logits[rows], due)

    def forget(self, reply: Reply) -> None:
        if run := self._runs.pop(reply, None):
            self._scheduler.evict(run.sequence)
            self._backend.release(run.sequence)

    def _run_of(self, reply: Reply) -> _Run:
        if reply not in self._runs:
            sampler = Sampler(reply.request, self._defaults, reply.prompt_ids)
            for token in reply.token_ids:
                sampler.accept(token)
            tokens, tenant = reply.prompt_ids + reply.token_ids, keys.tenant_of(reply.claim.address)
            sequence = Sequence(tokens, tenant, reply.needs_prompt_scores)
            self._runs[reply] = _Run(reply, sequence, sampler)
        return self._runs[reply]

    def _score_prompt(self, run: _Run, chunk: Chunk, logits: torch.Tensor) -> None:
        following = run.sequence.tokens[chunk.start + 1 : chunk.end + 1]
        top = run.reply.request.top_logprobs
        run.prompt_scores[chunk.start :] = score(logits[: len(following)], following, top)
        if chunk.end == len(run.sequence.tokens):
            run.sequence.scoring = False
            run.reply.add_prompt_scores(run.prompt_scores)

    def _sample(self, logits: torch.Tensor, runs: list[_Run]) -> None:
        masks = {row: run.reply.banned_tokens() for row, run in enumerate(runs)}
        banned = {row: mask for row, mask in masks.items() if mask is not None}
        draws = sample(logits, [run.sampler for run in runs], banned)
        for run, drawn in zip(runs, draws, strict=True):
            if run.reply.finished:  # its grammar has come to a dead end
                continue
            if not run.reply.token_ids:
                run.reply.record(cached_tokens=run.sequence.reused or 0)
            run.reply.add(drawn)
            if drawn.token_id is not None:
                run.sequence.tokens.append(drawn.token_id)
                run.sampler.accept(drawn.token_id)
        self.tokens_computed += len(runs)
