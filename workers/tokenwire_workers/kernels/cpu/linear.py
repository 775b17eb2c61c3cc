"""Linear layers on the CPU: weights in the checkpoint's own type, sums in float32."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenwire_workers.kernels.cpu.compiler import PANEL, ROWS, kernel
from tokenwire_workers.kernels.cpu.thread_pool import WorkCounters, current_item, take, wait
from tokenwire_workers.kernels.cpu.tile import tile
from tokenwire_workers.kernels.cpu.vectors import BFLOAT16_BITS, FLOAT16_BITS

Floats = NDArray[np.float32]
Panels = NDArray[Any]  # [outputs / PANEL, inputs, PANEL]

ROW_BLOCK = 96  # rows that stay in the L2 cache while a panel passes over them
_ITEMS_PER_BLOCK = 24  # enough to even out the threads, few enough to keep reads sequential
_STRANDS = 4  # a core draws more from memory when it reads several places at once
_STORED_AS: dict[torch.dtype, np.dtype[Any]] = {
    torch.bfloat16: BFLOAT16_BITS,
    torch.float16: FLOAT16_BITS,
}
_FLOAT_TYPE = {bits: dtype for dtype, bits in _STORED_AS.items()}


def padded(width: int) -> int:
    return -(-width // PANEL) * PANEL


@kernel
def count_strand_rows(inputs: int) -> int:
    """The rows in each strand of a panel."""
    return 1 if inputs % _STRANDS else inputs // _STRANDS


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> NDArray[Any]:
    """Zeros that start on a cache line, and take up memory only once they are written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return np.reshape(raw[start : start + size].view(dtype), shape)


def stored(weight: torch.Tensor) -> NDArray[Any]:
    """The weight's own bytes, in the integer type that stands for its float type."""
    weight = weight.detach()
    if weight.dtype in _STORED_AS:
        return weight.view(torch.int16).numpy().view(_STORED_AS[weight.dtype])
    return weight.float().numpy()


def pack(weight: torch.Tensor, into: Panels | None = None) -> Panels:
    """Lay out an [outputs, inputs] weight as the panels that `tile` reads."""
    source = stored(weight)
    outputs, inputs = source.shape
    if into is None:
        into = aligned((padded(outputs) // PANEL, inputs, PANEL), source.dtype)
    if outputs % PANEL:
        source = np.pad(source, ((0, -outputs % PANEL), (0, 0)))
    strand_rows = count_strand_rows(inputs)
    reordered = source.reshape(len(into), PANEL, strand_rows, -1).transpose(0, 3, 2, 1)
    strands = into.reshape(reordered.shape)
    if source.dtype == BFLOAT16_BITS:  # interleaved, as `emit_load` reads them
        strands[..., 0::2], strands[..., 1::2] = np.split(reordered, 2, axis=3)
    else:
        strands[:] = reordered
    return into


def unpack_rows(panels: Panels, rows: NDArray[Any]) -> torch.Tensor:
    """Rows of the weight in float32: an embedding, without a second copy of a tied table."""
    lanes = rows % PANEL
    if panels.dtype == BFLOAT16_BITS:  # interleaved, as `emit_load` reads them
        lanes = 2 * lanes % PANEL + 2 * lanes // PANEL
    strands = panels.reshape(len(panels), -1, count_strand_rows(panels.shape[1]), PANEL)
    found = torch.from_numpy(strands[rows // PANEL, :, :, lanes]).transpose(-1, -2).flatten(-2)
    return found.view(_FLOAT_TYPE.get(panels.dtype, torch.float32)).float()


@kernel
def multiply_panel(
    x: Floats, first: int, last: int, w: Panels, panel: int, out: Floats, add: bool
) -> None:
    """One panel's columns of out[first:last] = x[first:last] @ w."""
    depth, x_width, width = w.shape[1], x.shape[1], out.shape[1]
    weights, strand_rows = (w, panel * depth * PANEL, PANEL), count_strand_rows(depth)
    for row in range(first, last, ROWS):
        source = (x, row * x_width, x_width)
        target = (out, row * width + panel * PANEL, width)
        tile(min(ROWS, last - row), depth, strand_rows, source, weights, target, add)


@kernel
def count_items(rows: int, panels: int) -> int:
    return -(-rows // ROW_BLOCK) * min(panels, _ITEMS_PER_BLOCK)


@kernel
def item_bounds(item: int, rows: int, panels: int) -> tuple[int, int, int, int]:
    """The first and last row and panel of an item, each last one excluded."""
    blocks, parts = -(-rows // ROW_BLOCK), min(panels, _ITEMS_PER_BLOCK)
    block, part = divmod(item, parts)
    tiles = -(-rows // ROWS)
    first, last = block * tiles // blocks * ROWS, (block + 1) * tiles // blocks * ROWS
    return first, min(last, rows), part * panels // parts, (part + 1) * panels // parts


@kernel
def multiply(
    counters: WorkCounters, thread: int, x: Floats, w: Panels, out: Floats, add: bool
) -> None:
    """A phase: out = x @ w, or += if `add`."""
    while take(counters, thread, count_items(len(x), len(w))):
        item = current_item(counters, thread)
        first, last, first_panel, last_panel = item_bounds(item, len(x), len(w))
        for panel in range(first_panel, last_panel):
            multiply_panel(x, first, last, w, panel, out, add)


@kernel
def linear(
    counters: WorkCounters, thread: int, x: Floats, w: Panels, out: Floats, add: bool
) -> None:
    multiply(counters, thread, x, w, out, add)
    wait(counters, thread)
