"""Paged KV caches for the batched back end, each with the attention that reads it."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from tokenwire_workers.batch import PAGE, Chunk, Layout, lay_out
from tokenwire_workers.kernels.cpu import attention as cpu
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.kernels.cpu.kv_pages import allocate_cache
from tokenwire_workers.kernels.cpu.thread_pool import ThreadPool

Tensor = torch.Tensor

_NO_SINKS = np.zeros(0, np.float32)


class Shape(NamedTuple):
    """The dimensions of one layer's attention."""

    heads: int
    kv_heads: int
    head_dim: int


class States(NamedTuple):
    """What a layer hands to attention. `q`, `k` and `v` are [rows, heads, head_dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None  # a score for each head, which draws weight and has no value


class Batch(NamedTuple):
    """A `Layout` on the model's device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    lengths: Tensor
    rotary: Tensor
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

    def attend(self, layer: int, states: States, params: AttentionParams) -> Tensor:
        """Store the step's keys and values, and attend."""

    def gather(self, layer: int, pages: list[int]) -> tuple[Tensor, Tensor]:
        """A copy of these pages' keys and values, each as [tokens, heads, head_dim]."""


class CpuCache:
    """A cache in the layout that the Numba attention kernel reads."""

    _layout: Layout

    def __init__(self, shapes: list[Shape], pages: int, thread_pool: ThreadPool) -> None:
        self._shapes = shapes
        self._layers = [allocate_cache(1, pages, s.kv_heads, s.head_dim) for s in shapes]
        self._scratch = {
            shape: cpu.allocate_scratch(
                thread_pool.size, shape.heads // shape.kv_heads, shape.head_dim, pages * PAGE
            )
            for shape in set(shapes)
        }
        self._thread_pool = thread_pool
        self._positions_read = 0

    def begin(self, chunks: list[Chunk]) -> Batch:
        self._layout = lay_out(chunks, cpu.BLOCK_TOKENS)
        self._positions_read = int(self._layout.positions.sum())
        return Batch(*map(torch.from_numpy, self._layout))

    def attend(self, layer: int, states: States, params: AttentionParams) -> Tensor:
        q, k, v, sinks = states
        qkv = torch.cat((q, k, v), 1).float().contiguous().numpy().reshape(len(q), -1)
        out = np.empty((len(q), q.shape[1] * q.shape[2]), np.float32)
        (keys,), (values,) = self._layers[layer]
        scores = _NO_SINKS if sinks is None else sinks.detach().float().numpy()
        scratch = self._scratch[self._shapes[layer]]
        work = 4 * self._positions_read * out.shape[1]
        self._thread_pool.run(
            work, cpu.attention, self._layout, qkv, keys, values, params, scores, scratch, out
        )
        return torch.from_numpy(out).view(q.shape).to(q.dtype)

    def gather(self, layer: int, pages: list[int]) -> tuple[Tensor, Tensor]:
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
        self._device = device
        self._layers = [
            torch.zeros(2, self.spare_slot + 1, s.kv_heads, s.head_dim, device=device, dtype=dtype)
            for s in shapes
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
        single = layout.blocks[:, 1] == 1
        for blocks in (layout.blocks[single], layout.blocks[~single]):
            if len(blocks):
                length = (layout.positions[blocks[:, 0]] + blocks[:, 1]).max()
                self._groups.append((self._upload(blocks), int(blocks[:, 1].max()), int(length)))

    def attend(self, layer: int, states: States, params: AttentionParams) -> Tensor:
        keys, values = self._layers[layer]
        keys.index_copy_(0, self.batch.slots, states.k)
        values.index_copy_(0, self.batch.slots, states.v)
        return self._read(states, keys, values, params)

    def gather(self, layer: int, pages: list[int]) -> tuple[Tensor, Tensor]:
        slots = (np.array(pages)[:, None] * PAGE + np.arange(PAGE)).ravel()
        keys, values = self._layers[layer][:, self._upload(slots)]
        return keys, values

    def _read(
        self, states: States, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        q = states.q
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
            scores = scores.masked_fill(masked, -torch.inf)
            if states.sinks is not None:
                sinks = states.sinks.float().view(keys.shape[1], -1, 1, 1)
                scores = torch.cat((scores, sinks.expand(*scores.shape[:-1], 1)), -1)
            weights = scores.softmax(-1)[..., :length].to(q.dtype)
            out[rows] = torch.einsum("bhgqk,bkhd->bqhgd", weights, values[slots]).flatten(2, 3)
        return out
