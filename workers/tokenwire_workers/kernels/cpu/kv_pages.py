"""The pages of the KV cache on the CPU, laid out as the panels that `tile` reads."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenwire_workers.batch import PAGE
from tokenwire_workers.kernels.cpu.compiler import PANEL, kernel
from tokenwire_workers.kernels.cpu.linear import Floats, aligned, padded
from tokenwire_workers.kernels.cpu.vectors import store_one

# Keys are [pages, heads, PAGE / PANEL, head_dim, PANEL], and values are
# [pages, heads, head_dim / PANEL, PAGE, PANEL]. They are float32 or the bits of float16.
Pages = NDArray[Any]


def allocate_cache(
    layers: int, pages: int, kv_heads: int, head_dim: int, dtype: DTypeLike = np.float32
) -> tuple[Pages, Pages]:
    """Keys and values, each stacked over the layers."""
    shape = (layers, pages, kv_heads)
    keys = aligned((*shape, PAGE // PANEL, head_dim, PANEL), dtype)
    return keys, aligned((*shape, padded(head_dim) // PANEL, PAGE, PANEL), dtype)


def page_bytes(kv_heads: int, head_dim: int, dtype: DTypeLike = np.float32) -> int:
    return kv_heads * PAGE * (head_dim + padded(head_dim)) * np.dtype(dtype).itemsize


@kernel
def store_kv(keys: Pages, values: Pages, slot: int, key: Floats, value: Floats) -> None:
    """Write one token's keys and values, all heads side by side, to its slot."""
    page, offset = divmod(slot, PAGE)
    panel, lane = divmod(offset, PANEL)
    head_dim = keys.shape[3]
    for head in range(keys.shape[1]):
        source, target = key[head * head_dim :], keys[page, head, panel]
        for i in range(head_dim):
            store_one(target, i * PANEL + lane, source[i])
        for part in range(values.shape[2]):
            source, row = value[head * head_dim + part * PANEL :], values[page, head, part, offset]
            for i in range(min(PANEL, head_dim - part * PANEL)):
                store_one(row, i, source[i])
