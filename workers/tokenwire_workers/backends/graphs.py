"""Replays the batched back end's steps as CUDA graphs, which spares launching each kernel."""

import warnings
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.backends.kv_cache import Batch, TensorCache
from tokenwire_workers.batch import PAGE, Chunk, Indices, Layout, lay_out

# A step is padded to the next of these many rows. A longer one runs without a graph.
_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280)
_TOLERANCE = 0.1  # relative; padding changes which matrix kernels run, and so the rounding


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


def buckets(max_batch: int, block_tokens: int) -> list[Bucket]:
    return [
        Bucket(rows, min(rows, max_batch), min(rows, max_batch + rows // block_tokens))
        for rows in _ROWS
    ]


class Graphed:
    """Replays a captured graph for each step that fits a bucket, and runs the rest eagerly."""

    name = "batched+graphs"

    def __init__(self, eager: Batched, max_batch: int, context: int) -> None:
        assert isinstance(eager.cache, TensorCache)
        self.pages = eager.pages
        # A bucket holds only `max_batch` rows of logits, and a step with more runs without a graph.
        self.rules = replace(eager.rules, proposal_rows=min(eager.rules.proposal_rows, max_batch))
        self._eager, self._cache = eager, eager.cache
        self._buckets = buckets(max_batch, self._cache.block_tokens)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        probe = eager.forward([Chunk(0, [0], 0, [0], 1)])
        size = sum(self._buckets[-1].sizes) + max_batch * -(-context // PAGE)
        # All graphs read and write the same two buffers, and share one pool for the rest.
        self._input = torch.zeros(size, dtype=torch.int64, device=probe.device)
        self._output = torch.zeros(max_batch, probe.shape[1], device=probe.device)
        try:
            pool = torch.cuda.graph_pool_handle()
            for bucket in reversed(self._buckets):
                self._graphs.insert(0, self._capture(bucket, pool))
        except RuntimeError as error:
            raise Unsupported(str(error).splitlines()[0]) from error
        for bucket in self._buckets:
            self._check(bucket, probe.shape[1])

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        layout = lay_out(chunks, self._cache.block_tokens)
        index = bisect_left(_ROWS, len(layout.tokens))
        fits = index < len(_ROWS) and self._buckets[index].holds(layout)
        if not fits or any(chunk.shown for chunk in chunks):  # a graph takes ids, not embeddings
            return self._eager.forward(chunks)
        self._load(self._buckets[index], layout)
        self._graphs[index].replay()
        return self._output[: len(layout.logit_rows)]

    def release(self, key: Hashable) -> None:
        pass

    def _load(self, bucket: Bucket, layout: Layout) -> None:
        flat = torch.from_numpy(bucket.pad(layout, self._cache.spare_slot))
        self._input[: len(flat)].copy_(flat, non_blocking=True)

    @torch.inference_mode()
    def _capture(self, bucket: Bucket, pool: object) -> torch.cuda.CUDAGraph:
        self._load(bucket, lay_out([Chunk(0, [0], 0, [0], 1)], 1))
        sizes = [*bucket.sizes, len(self._input) - sum(bucket.sizes)]
        self._cache.batch = batch = Batch.over(self._input, sizes)
        with _forbid_waiting():  # also warms up what a capture can't allocate
            self._eager.run(batch)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):  # type: ignore[arg-type]
            self._output[: bucket.num_logits] = self._eager.run(batch)
        return graph

    def _check(self, bucket: Bucket, vocab_size: int) -> None:
        """A graph freezes every choice that Python made, so try each on other input."""
        count = min(bucket.num_logits, self.pages, -(-bucket.rows // 8))
        length = min(bucket.rows // count, self.pages // count * PAGE)
        pages = -(-length // PAGE)
        tokens = np.random.default_rng(0).integers(vocab_size, size=(count, length)).tolist()
        chunks = [
            Chunk(i, tokens[i], 0, list(range(i * pages, (i + 1) * pages)), 1) for i in range(count)
        ]
        found = self.forward(chunks).clone()
        expected = self._eager.forward(chunks)
        error = (found - expected).norm() / expected.norm()
        if not error < _TOLERANCE:
            raise Unsupported(f"the graph for {bucket.rows} rows is off by {error:.1%}")


@contextmanager
def _forbid_waiting() -> Iterator[None]:
    """A model that reads a value back from the GPU can't be captured; find out harmlessly."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
