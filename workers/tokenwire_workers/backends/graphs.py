"""Replays the batched back end's steps as CUDA graphs, which spares launching each kernel."""

import gc
import logging
import warnings
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.backends.kv_cache import Batch, TensorCache
from tokenwire_workers.batch import PAGE, Chunk, Indices, Layout, lay_out

# A step is padded to the next of these many rows. A longer one runs without a graph.
_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280)
# Relative, for the median row and for any: padding changes the matrix kernels, and so the rounding.
_TOLERANCE, _WORST_ROW = 0.1, 0.5
_CHECKED_SEQUENCES = 8

log = logging.getLogger(__name__)


class Bucket(NamedTuple):
    """The fixed sizes that one graph is captured for, and that a step is padded to."""

    rows: int
    num_logits: int
    blocks: int

    def holds(self, layout: Layout) -> bool:
        return len(layout.logit_rows) <= self.num_logits and len(layout.blocks) <= self.blocks

    @property
    def sizes(self) -> list[int]:
        """Those of a layout's columns but the last, `pages`, which needs no padding."""
        recent = (self.rows, 3 * self.blocks, 4 * self.num_logits)
        return [*[self.rows] * 5, self.num_logits, 3 * self.blocks, *recent]

    def pad(self, layout: Layout, spare_slot: int) -> Indices:
        """The layout as one array. Added rows write to the spare slot; added blocks are empty."""
        flat = np.zeros(sum(self.sizes) + len(layout.pages), np.int64)
        flat[2 * self.rows : 3 * self.rows] = spare_slot
        for start, column in zip(np.cumsum([0, *self.sizes]), layout, strict=True):
            flat[start : start + column.size] = column.ravel()
        return flat


def buckets(max_batch: int, context: int, block_tokens: int) -> list[Bucket]:
    return [
        Bucket(rows, min(rows, max_batch), min(rows, max_batch + rows // block_tokens))
        for rows in _ROWS[: bisect_left(_ROWS, max_batch * context) + 1]
    ]


class Graphed:
    """Replays a captured graph for each step that fits a bucket, and runs the rest eagerly."""

    def __init__(self, eager: Batched, max_batch: int, context: int) -> None:
        assert isinstance(eager.cache, TensorCache)
        self.pages = eager.pages
        # A bucket holds only `max_batch` rows of logits, and a step with more runs without a graph.
        self.rules = replace(eager.rules, proposal_rows=min(eager.rules.proposal_rows, max_batch))
        self._eager, self._cache, self._context = eager, eager.cache, context
        self._buckets = buckets(max_batch, context, self._cache.block_tokens)
        self._graphs: dict[Bucket, torch.cuda.CUDAGraph] = {}
        probe = eager.forward([Chunk(0, [0], 0, [0], 1)])
        size = sum(self._buckets[-1].sizes) + 2 * max_batch * -(-context // PAGE)  # two tables each
        # All graphs read and write the same two buffers, and share one pool for the rest.
        self._input = torch.zeros(size, dtype=torch.int64, device=probe.device)
        self._output = torch.zeros(max_batch, probe.shape[1], device=probe.device)
        self._capture_all()
        self.name = "batched+graphs" if self._graphs else eager.name

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        layout = self._lay_out(chunks)
        bucket = next((each for each in self._buckets if each.rows >= len(layout.tokens)), None)
        has_images = any(chunk.shown for chunk in chunks)  # a graph takes ids, not embeddings
        if bucket not in self._graphs or not bucket.holds(layout) or has_images:
            return self._eager.forward(chunks)
        return self._replay(bucket, layout)

    def release(self, key: Hashable) -> None:
        pass

    def _lay_out(self, chunks: list[Chunk]) -> Layout:
        return lay_out(self._eager.complete(chunks), self._cache.block_tokens)

    @torch.inference_mode()
    def _replay(self, bucket: Bucket, layout: Layout) -> torch.Tensor:
        self._load(bucket, layout)
        self._graphs[bucket].replay()
        return self._output[: len(layout.logit_rows)]

    def _load(self, bucket: Bucket, layout: Layout) -> None:
        flat = torch.from_numpy(bucket.pad(layout, self._cache.spare_slot))
        self._input[: len(flat)].copy_(flat, non_blocking=True)

    def _capture_all(self) -> None:
        """The largest first, since the others then fit into its memory."""
        gc.collect()  # to free an old graph or tensor during a capture would spoil the capture
        pool, lost, reason = None, [], ""
        for bucket in reversed(self._buckets):
            try:
                self._graphs[bucket] = self._capture(bucket, pool)
                self._check(bucket)
                pool = self._graphs[bucket].pool()
            except Exception as error:  # torch's, Triton's or the check's
                self._graphs.pop(bucket, None)
                pool, reason = None, f"{error!r:.300}"  # torch may never release the old pool
                lost.append(bucket.rows)
        if lost:
            log.warning("running without CUDA graphs for steps of %s rows: %s", lost[::-1], reason)

    @torch.inference_mode()
    def _capture(self, bucket: Bucket, pool: Any) -> torch.cuda.CUDAGraph:
        self._load(bucket, self._lay_out([Chunk(0, [0], 0, [0], 1)]))
        sizes = [*bucket.sizes, len(self._input) - sum(bucket.sizes)]
        self._cache.batch = batch = Batch.over(self._input, sizes)
        graph = torch.cuda.CUDAGraph()
        self._eager.run(batch)  # a first run may compile, allocate and wait
        with _forbid_waiting():
            self._eager.run(batch)
        # A capture that fails leaves its own stream current, unless this puts the old one back.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, pool):
            self._output[: bucket.num_logits] = self._eager.run(batch)
        return graph

    def _check(self, bucket: Bucket) -> None:
        """A graph freezes every choice that Python made, so try each on other input.

        A quarter of its rows are padding, and each sequence has over a page cached.
        """
        rows = max(1, bucket.rows * 3 // 4)
        usable = min(self.pages, self.rules.recent_pages or self.pages)
        count = min(rows, bucket.num_logits, usable // 2, _CHECKED_SEQUENCES)
        end = min(PAGE + 5 + rows // count, self._context, usable // count * PAGE)
        start, pages = min(PAGE + 5, end - 1), -(-end // PAGE)
        rng = np.random.default_rng(bucket.rows)
        tokens = rng.integers(self._output.shape[1], size=(count, end)).tolist()
        tables = rng.permutation(count * pages).reshape(count, pages).tolist()
        cached = [Chunk(i, tokens[i][:start], 0, tables[i], 1, end) for i in range(count)]
        chunks = [Chunk(i, tokens[i][start:], start, tables[i], 1) for i in range(count)]
        self._eager.forward(cached)
        found = self._replay(bucket, self._lay_out(chunks))
        self._eager.forward(cached)  # a recurrent layer's state has moved on
        expected = self._eager.forward(chunks)
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
        # In 16 bits, the rounding may send a row to another expert.
        most = errors.max()
        is_near = errors.median() < _TOLERANCE and (self._eager.has_experts or most < _WORST_ROW)
        if not (most < 1e-3 if self._eager.dtype == torch.float32 else is_near):
            raise Unsupported(f"the graph for {bucket.rows} rows is off by up to {most:.1%}")


@contextmanager
def _forbid_waiting() -> Iterator[None]:
    """A model that reads a value back from the GPU can't be captured; find out harmlessly."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
