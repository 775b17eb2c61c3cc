"""Paged KV caches for the batched back end, each with the attention that reads it."""

from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch

from tokenwire_workers.batch import PAGE, Chunk, Columns, Layout, lay_out
from tokenwire_workers.kernels.cpu import attention as cpu
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.kernels.cpu.kv_pages import allocate_cache
from tokenwire_workers.kernels.cpu.thread_pool import ThreadPool

Tensor = torch.Tensor
Batch = Columns[Tensor]  # a `Layout` on the model's device

_NO_SINKS = np.zeros(0, np.float32)


class Shape(NamedTuple):
    """The dimensions of one layer's attention."""

    heads: int
    kv_heads: int
    head_dim: int
    recent_pages: int = 0  # if it keeps only its window: of the second pool, with page 0


class States(NamedTuple):
    """What a layer hands to attention. `q`, `k` and `v` are [rows, heads, head_dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None  # a score for each head, which draws weight and has no value


class Cache(Protocol):
    """Keeps keys and values in pages, and computes attention over them."""

    def begin(self, chunks: list[Chunk]) -> Batch:
        """Prepare for a step."""

    def attend(self, layer: int, states: States, params: AttentionParams) -> Tensor:
        """Store the step's keys and values, and attend."""

    def gather(self, layer: int, chunk: Chunk, places: range) -> tuple[Tensor, Tensor]:
        """A copy of some of a sequence's pages: keys and values, as [tokens, heads, head_dim]."""


class CpuCache:
    """A cache in the layout that the Numba attention kernel reads."""

    _layout: Layout

    def __init__(self, shapes: list[Shape], pages: int, thread_pool: ThreadPool) -> None:
        self._shapes = shapes
        self._layers = [
            allocate_cache(1, s.recent_pages or pages, s.kv_heads, s.head_dim) for s in shapes
        ]
        self._scratch = {
            shape: cpu.allocate_scratch(
                thread_pool.size, shape.heads // shape.kv_heads, shape.head_dim, pages * PAGE
            )
            for shape in set(shapes)
        }
        self._thread_pool = thread_pool

    def begin(self, chunks: list[Chunk]) -> Batch:
        self._layout = lay_out(chunks, cpu.BLOCK_TOKENS)
        return Batch(*map(torch.from_numpy, self._layout))

    def attend(self, layer: int, states: States, params: AttentionParams) -> Tensor:
        q, k, v, sinks = states
        qkv = torch.cat((q, k, v), 1).float().contiguous().numpy().reshape(len(q), -1)
        out = np.empty((len(q), q.shape[1] * q.shape[2]), np.float32)
        (keys,), (values,) = self._layers[layer]
        scores = _NO_SINKS if sinks is None else sinks.detach().float().numpy()
        shape, scratch = self._shapes[layer], self._scratch[self._shapes[layer]]
        layout = self._layout.in_second_pool() if shape.recent_pages else self._layout
        work = 4 * int(layout.positions.sum()) * out.shape[1]
        self._thread_pool.run(
            work, cpu.attention, layout, qkv, keys, values, params, scores, scratch, out
        )
        return torch.from_numpy(out).view(q.shape).to(q.dtype)

    def gather(self, layer: int, chunk: Chunk, places: range) -> tuple[Tensor, Tensor]:
        pages = _find_pages(self._shapes[layer], chunk, places)
        keys, values = (torch.from_numpy(each[0][pages]) for each in self._layers[layer])
        keys = keys.permute(0, 2, 4, 1, 3).flatten(0, 2)
        values = values.permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(2)
        return keys, values[..., : keys.shape[2]]


class TensorCache:
    """Plain torch, for any device. It gathers each block's pages, so it copies much."""

    block_tokens = 128
    batch: Batch

    def __init__(
        self, shapes: list[Shape], pages: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        # Rows that only pad a step write to one slot past the last page.
        self.spare_slot = pages * PAGE
        self._shapes, self._device = shapes, device
        zeros = partial(torch.zeros, device=device, dtype=dtype)
        self._layers = [
            zeros(2, (s.recent_pages or pages) * PAGE + 1, s.kv_heads, s.head_dim) for s in shapes
        ]
        self._groups: list[tuple[Tensor, int, int]] = []

    def begin(self, chunks: list[Chunk]) -> Batch:
        layout = lay_out(chunks, self.block_tokens)
        flat = self._upload(np.concatenate([column.ravel() for column in layout]))
        self.batch = Batch.over(flat, [column.size for column in layout])
        self._plan(layout)
        return self.batch

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)

    def _plan(self, layout: Layout) -> None:
        """Single tokens go apart from longer blocks, so that they aren't padded to those."""
        self._groups = []
        first_rows, counts, _ = layout.blocks.T
        for group in (np.flatnonzero(counts == 1), np.flatnonzero(counts > 1)):
            if len(group):
                length = (layout.positions[first_rows] + counts)[group].max()
                self._groups.append((self._upload(group), int(counts[group].max()), int(length)))

    def attend(self, layer: int, states: States, params: AttentionParams) -> Tensor:
        keys, values = self._layers[layer]
        batch = self.batch.in_second_pool() if self._shapes[layer].recent_pages else self.batch
        keys.index_copy_(0, batch.slots, states.k)
        values.index_copy_(0, batch.slots, states.v)
        return self._read(states, keys, values, params, batch)

    def gather(self, layer: int, chunk: Chunk, places: range) -> tuple[Tensor, Tensor]:
        pages = _find_pages(self._shapes[layer], chunk, places)
        slots = (np.array(pages)[:, None] * PAGE + np.arange(PAGE)).ravel()
        keys, values = self._layers[layer][:, self._upload(slots)]
        return keys, values

    def _read(
        self, states: States, keys: Tensor, values: Tensor, params: AttentionParams, batch: Batch
    ) -> Tensor:
        q = states.q
        out = torch.empty_like(q)
        for group, height, length in self._groups:
            first, count, table_start = batch.blocks[group, :, None].unbind(1)
            # Padding repeats a block's last row and last key, so nothing stale is ever read.
            rows = first + torch.arange(height, device=q.device).minimum(count - 1)
            query_positions = batch.positions[rows]
            window = params.window or length
            oldest = (query_positions[:, :1] - window + 1).clamp(min=0)
            length = min(length, window + height - 1)
            key_positions = oldest + torch.arange(length, device=q.device)
            read = key_positions.minimum(query_positions[:, -1:])
            slots = batch.pages[table_start + read // PAGE] * PAGE + read % PAGE
            grouped = q[rows].unflatten(2, (keys.shape[1], -1))
            scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, keys[slots]).float() * params.scale
            if params.softcap:
                scores = torch.tanh(scores / params.softcap) * params.softcap
            distance = (query_positions[:, :, None] - key_positions[:, None])[:, None, None]
            masked = (distance < 0) | (distance >= window)
            scores = scores.masked_fill(masked, -torch.inf)
            if states.sinks is not None:
                sinks = states.sinks.float().view(keys.shape[1], -1, 1, 1)
                scores = torch.cat((scores, sinks.expand(*scores.shape[:-1], 1)), -1)
            weights = scores.softmax(-1)[..., :length].to(q.dtype)
            out[rows] = torch.einsum("bhgqk,bkhd->bqhgd", weights, values[slots]).flatten(2, 3)
        return out


def _find_pages(shape: Shape, chunk: Chunk, places: range) -> list[int]:
    return [1 + chunk.recent[at] if shape.recent_pages else chunk.pages[at] for at in places]
