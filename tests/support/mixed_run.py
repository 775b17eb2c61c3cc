"""Puts a model through all that can happen to a batch, and compares its logits with stock ones."""

import logging
import math
from contextlib import contextmanager
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from unittest.mock import patch

import numpy as np
import torch

from tests.support import local
from tests.support.models import load_stock
from tokenwire_workers.batch import PAGE

SLOTS = 6


@contextmanager
def fallbacks():
    """Gives the warnings that a worker has logged so far. Each slow path has one."""
    log, handler = logging.getLogger("tokenwire_workers"), BufferingHandler(10**6)
    handler.setLevel(logging.WARNING)
    handler.addFilter(lambda record: ".text." not in record.name)  # those are about the tokenizer
    with patch.multiple(log, handlers=[handler], propagate=False):
        yield lambda: [record.getMessage() for record in handler.buffer]


def load_on_the_fast_path(folder, device, **settings):
    with fallbacks() as warned:
        model = local.load(folder, device=device, **settings)
    assert not warned(), f"it fell back to a slow path: {warned()}"
    assert model.decoder.name == "batched+graphs", f"it runs on {model.decoder.name}"
    return model


@dataclass
class Run:
    """The logits that a back end gave each sequence, and what happened on the way."""

    # For each sequence: a position, the chunk that it was computed in, and its logits.
    rows: dict = field(default_factory=dict)
    counts: dict = field(default_factory=lambda: {"padded_steps": 0, "preemptions": 0})
    _starts: dict = field(default_factory=dict)

    def watch(self, backend):
        forward, replay = backend.forward, backend._replay

        def watched_forward(chunks):
            logits = forward(chunks)
            parts = logits.cpu().clone().split([chunk.num_logits for chunk in chunks])
            for chunk, own in zip(chunks, parts, strict=True):
                self.counts["preemptions"] += chunk.start <= self._starts.get(chunk.key, -1)
                self._starts[chunk.key] = chunk.start
                numbered = enumerate(own, chunk.end - chunk.num_logits)
                self.rows.setdefault(chunk.key, []).extend((at, chunk, row) for at, row in numbered)
            return logits

        def watched_replay(bucket, layout):
            self.counts["padded_steps"] += bucket.rows > len(layout.tokens)
            return replay(bucket, layout)

        return patch.multiple(backend, forward=watched_forward, _replay=watched_replay)

    def beside(self, *stock_models, switch=math.inf):
        """Our logits and each model's, row for row. Past `switch`, LongRoPE has other factors."""
        columns = [[] for _ in range(1 + len(stock_models))]
        for sequence, rows in self.rows.items():
            tokens = sequence.tokens
            for is_long in (False, True):
                kept = [
                    (at, row)
                    for at, chunk, row in rows
                    # Not after a wrong draft.
                    if chunk.tokens[: at + 1 - chunk.start] == tokens[chunk.start : at + 1]
                    and (max(chunk.length, chunk.end) > switch) == is_long
                ]
                if not kept:
                    continue
                places, ours = zip(*kept, strict=True)
                ids = torch.tensor([tokens if is_long else tokens[: min(switch, len(tokens))]])
                columns[0].append(torch.stack(ours))
                for column, stock in zip(columns[1:], stock_models, strict=True):
                    logits = stock(ids.to(stock.device), use_cache=False).logits[0]
                    column.append(logits[list(places)].float().cpu())
        return [torch.cat(column) for column in columns]


def run_mixed(model, unit):
    """A lone reply that repeats itself, then its second turn among others in too small a cache."""
    rng, run, decoder = np.random.default_rng(0), Run(), model.decoder
    sizes = (2 * unit + 5, 1, unit + 11, 3 * unit)
    first, *prompts = (rng.integers(3, 259, size).tolist() for size in sizes)
    request = {"max_tokens": max(unit, PAGE + 2), "ignore_eos": True, "seed": 0}
    requests = [request | {"prompt": prompt} for prompt in prompts]
    requests.append(request | {"prompt": prompts[1][::-1], "echo": True, "logprobs": True})
    pool, lengths = decoder._scheduler.pages, [3 * unit + 5, *(len(r["prompt"]) for r in requests)]
    while pool.free > 1 + sum(math.ceil(length / PAGE) for length in lengths):
        pool.allocate()  # as other requests would

    with run.watch(decoder._backend):
        repeating = {"prompt": first, "max_tokens": unit, "logit_bias": {"7": 100}}
        (turn,) = local.run(model, request | repeating)
        results = local.run(model, request | {"prompt": first + turn.ids}, *requests)
    assert [result.finish for result in (turn, *results)] == ["max_length"] * 6
    run.counts["cached_tokens"] = results[0].record["cached_tokens"]
    if decoder._backend.rules.proposal_rows:  # a hybrid takes no drafts
        run.counts["drafts_accepted"] = decoder.proposals_accepted
    assert all(run.counts.values()), f"the run lacked one of these: {run.counts}"
    return run


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def compare_with_stock(folder, device, dtype, unit):
    """In float32, within 1e-3. In 16 bits, about as near to float32 as transformers itself is."""
    sizes = {"max_batch": SLOTS, "max_context": 4 * unit + 2 * PAGE, "prefill_tokens": 2 * unit}
    model = load_on_the_fast_path(folder, device, dtype=dtype, **sizes)
    run, eager = run_mixed(model, unit), model.decoder._backend._eager
    stock = [load_stock(folder)]
    if eager.dtype != torch.float32:
        options = {"dtype": eager.dtype, "attn_implementation": "eager"}
        stock.append(type(stock[0]).from_pretrained(folder, **options).requires_grad_(False))
    stock = [each.to(model.device) for each in stock]
    ours, exact, *rounded = run.beside(*stock, switch=eager.rules.rope_switch or math.inf)
    assert exact.std() > 0.5, "the stock logits are too even to tell anything from"
    if rounded:
        # Rounding sends a few rows to other experts, in transformers too, so the worst says little.
        error, noise = ((x - exact).abs().amax(1).quantile(0.75).item() for x in (ours, *rounded))
        limit = 2 * noise
    else:
        error, limit = (ours - exact).abs().max().item(), 1e-3
    assert ours.isfinite().all(), "some logits are not finite"
    assert error < limit, (
        f"logits in {eager.dtype} are off by {error:.2g}, and may be by {limit:.2g}"
    )
    found = {"rows": len(ours), "error": error, "limit": limit, **run.counts}
    return found | {"second_pool_pages": eager.rules.recent_pages}
