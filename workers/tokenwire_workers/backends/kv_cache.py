"""Paged KV caches for the batched back end, each with the attention that reads it."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from tokenwire_workers.batch import PAGE, Chunk, Layout, lay_out
from tokenwire_workers.kernels.cpu import attention as cpu
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.kernels.cpu.thread_pool import ThreadPool

Tensor = torch.Tensor


class Shape(NamedTuple):
    """The dimensions of a model's attention."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int


class Batch(NamedTuple):
    """A `Layout` on the model's device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    blocks: Tensor
    pages: Tensor

    @classmethod
    def over(cls, flat: Tensor, sizes: list[int]) -> "Batch":
        batch = cls(*flat.split(sizes))
        return batch._replace(blocks=batch.blocks.view(-1, 3))


class Cache(Protocol):
    """Keeps keys and values in pages, and computes attention over them."""

    def begin(self, chunks: list[Chunk]) -> Batch:
        """Prepare for a step."""

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
    ) -> Tensor:
        """Store the step's keys and values, and attend. All are [rows, heads, head_dim]."""


class CpuCache:
    """A cache in the layout that the Numba attention kernel reads."""

    _layout: Layout

    def __init__(self, shape: Shape, pages: int, thread_pool: ThreadPool) -> None:
        layers, heads, kv_heads, head_dim = shape
        self._keys, self._values = cpu.allocate_cache(layers, pages, kv_heads, head_dim)
        self._scratch = cpu.allocate_scratch(
            thread_pool.size, heads // kv_heads, head_dim, pages * PAGE
        )
        self._thread_pool = thread_pool
        self._positions_read = 0

    def begin(self, chunks: list[Chunk]) -> Batch:
        self._layout = lay_out(chunks, cpu.BLOCK_TOKENS)
        self._positions_read = int(self._layout.positions.sum())
        return Batch(*map(torch.from_numpy, self._layout))

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
    ) -> Tensor:
        qkv = torch.cat((q, k, v), 1).contiguous().numpy().reshape(len(q), -1)
        out = np.empty((len(q), q.shape[1] * q.shape[2]), np.float32)
        cache = (self._keys[layer], self._values[layer])
        work = 4 * self._positions_read * out.shape[1]
        self._thread_pool.run(
            work, cpu.attention, self._layout, qkv, *cache, params, self._scratch, out
        )
        return torch.from_numpy(out).view(q.shape)


class TensorCache:
    """Plain torch, for any device. It gathers each block's pages, so it copies much."""

    block_tokens = 128
    batch: Batch

    def __init__(self, shape: Shape, pages: int, device: torch.device, dtype: torch.dtype) -> None:
        # Rows that only pad a step write to one slot past the last page.
        self.spare_slot = pages * PAGE
        dims = (shape.layers, self.spare_slot + 1, shape.kv_heads, shape.head_dim)
        self._keys = torch.zeros(dims, device=device, dtype=dtype)
        self._values = torch.zeros_like(self._keys)
        self._groups: list[tuple[Tensor, int, int]] = []

    def begin(self, chunks: list[Chunk]) -> Batch:
        layout = lay_out(chunks, self.block_tokens)
        flat = self._upload(np.concatenate([column.ravel() for column in layout]))
        self.batch = Batch.over(flat, [column.size for column in layout])
        self._plan(layout)
        return self.batch

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._keys.device, non_blocking=True)

    def _plan(self, layout: Layout) -> None:
        """Single tokens go apart from longer blocks, so that they aren't padded to those."""
        self._groups = []
        single = layout.blocks[:, 1] == 1
        for blocks in (layout.blocks[single], layout.blocks[~single]):
            if len(blocks):
                length = (layout.positions[blocks[:, 0]] + blocks[:, 1]).max()
                self._groups.append((self._upload(blocks), int(blocks[:, 1].max()), int(length)))

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
    ) -> Tensor:
        keys, values = self._keys[layer], self._values[layer]
        keys.index_copy_(0, self.batch.slots, k)
        values.index_copy_(0, self.batch.slots, v)
        return self._read(q, keys, values, params)

    def _read(self, q: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        out = torch.empty_like(q)
        for blocks, height, length in self._groups:
            first, count, table_start = blocks[:, :, None].unbind(1)
            # Padding repeats a block's last row and last key, so nothing stale is ever read.
            rows = first + torch.arange(height, device=q.device).minimum(count - 1)
            query_positions = self.batch.positions[rows]
            key_positions = torch.arange(length, device=q.device)
            read = key_positions.minimum(query_positions[:, -1:])
            slots = self.batch.pages[table_start + read // PAGE] * PAGE + read % PAGE
            grouped = q[rows].unflatten(2, (keys.shape[1], -1))
            scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, keys[slots]).float() * params.scale
            if params.softcap:
                scores = torch.tanh(scores / params.softcap) * params.softcap
            distance = query_positions[:, None, None, :, None] - key_positions
            masked = (distance < 0) | (distance >= (params.window or length))
            weights = scores.masked_fill(masked, -torch.inf).softmax(-1).to(q.dtype)
            out[rows] = torch.einsum("bhgqk,bkhd->bqhgd", weights, values[slots]).flatten(2, 3)
        return out
