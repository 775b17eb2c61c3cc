"""Linear layers on the CPU: weights in the checkpoint's own type or in int8, sums in float32."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenwire_workers.kernels.cpu.compiler import PANEL, ROWS, WIDE, WIDE_ROWS, kernel
from tokenwire_workers.kernels.cpu.int8 import (
    BLOCK,
    BLOCK_BYTES,
    count_blocks,
    quantise_panels,
    read_weight,
)
from tokenwire_workers.kernels.cpu.operands import CACHE_LINE
from tokenwire_workers.kernels.cpu.thread_pool import (
    WorkCounters,
    count_threads,
    current_item,
    take,
    wait,
)
from tokenwire_workers.kernels.cpu.tile import tile, wide_tile
from tokenwire_workers.kernels.cpu.vectors import BFLOAT16_BITS, FLOAT16_BITS, lane_of, load

Floats = NDArray[np.float32]
Panels = NDArray[Any]  # [outputs / PANEL, inputs, PANEL], or the blocks of `int8.py`
Part = tuple[int, int, int, int]  # the first and last row and panel, each last one excluded

_BLOCK_BYTES = 2**19  # of rows, which stay in the L2 cache while the panels pass over them
_SLAB = 2048  # inputs at a time, so that enough rows fit in a block
_PARTS_PER_THREAD = 3
_FAR = 8192  # bytes ahead, for a fetch into the L2 cache
_QUANTISED_AT_ONCE = 8  # panels, so that no float32 copy of a whole weight is made
_STORED_AS: dict[torch.dtype, np.dtype[Any]] = {
    torch.bfloat16: BFLOAT16_BITS,
    torch.float16: FLOAT16_BITS,
}
_FLOAT_TYPE = {bits: dtype for dtype, bits in _STORED_AS.items()}


def padded(width: int) -> int:
    return -(-width // PANEL) * PANEL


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


def empty_panels(weight: torch.Tensor, outputs: int, int8: bool, *stack: int) -> Panels:
    """Room for `outputs` rows like those of `weight`, or for a stack of as many."""
    panels, inputs = padded(outputs) // PANEL, weight.shape[1]
    if int8:
        return aligned((*stack, panels, count_blocks(inputs), BLOCK_BYTES), np.int8)
    return aligned((*stack, panels, inputs, PANEL), stored(weight[:1]).dtype)


def pack(weight: torch.Tensor, into: Panels | None = None) -> Panels:
    """Lay out an [outputs, inputs] weight as the panels that `tile` reads."""
    if into is None:
        into = empty_panels(weight, len(weight), int8=False)
    if into.dtype == np.int8:
        for first in range(0, len(into), _QUANTISED_AT_ONCE):
            last = first + _QUANTISED_AT_ONCE
            quantise_panels(weight[first * PANEL : last * PANEL], into[first:last])
        return into
    source = stored(weight)
    if len(source) % PANEL:
        source = np.pad(source, ((0, -len(source) % PANEL), (0, 0)))
    reordered = source.reshape(len(into), PANEL, -1).transpose(0, 2, 1)
    if source.dtype == BFLOAT16_BITS:  # interleaved, as `emit_load` reads them
        into[..., 0::2], into[..., 1::2] = np.split(reordered, 2, axis=2)
    else:
        into[:] = reordered
    return into


def unpack_rows(panels: Panels, rows: NDArray[Any]) -> torch.Tensor:
    """Rows of an exact weight in float32: an embedding, without a second copy of a tied table."""
    lanes = rows % PANEL
    if panels.dtype == BFLOAT16_BITS:  # interleaved, as `emit_load` reads them
        lanes = 2 * lanes % PANEL + 2 * lanes // PANEL
    found = torch.from_numpy(panels[rows // PANEL, :, lanes])
    return found.view(_FLOAT_TYPE.get(panels.dtype, torch.float32)).float()


@kernel
def read_output(panel: Panels, lane: int, into: Floats) -> None:
    """One output's weights, which in an embedding are one token's."""
    for i in range(len(into)):
        if panel.itemsize == 1:
            into[i] = read_weight(panel, lane, i)
        else:
            into[i] = lane_of(load(panel, i * PANEL), lane)


@kernel
def _slab_depth(w: Panels) -> int:
    """A deep product is cut into slabs. A chain of float sums goes on across a cut unchanged."""
    depth: int = w.shape[1]
    return depth if w.itemsize == 1 else -(-depth // -(-depth // _SLAB))


@kernel
def _multiply_slab(
    x: Floats, w: Panels, out: Floats, add: bool, part: Part, start: int, depth: int
) -> None:
    first, last, first_panel, last_panel = part
    rows, x_width, width, size = last - first, x.shape[1], out.shape[1], w.shape[1] * w.shape[2]
    tiles = -(-rows // ROWS)
    pace = -(-CACHE_LINE // tiles)
    for panel in range(first_panel, last_panel):
        weights = (w, panel * size + start * PANEL, size)
        for index in range(tiles):
            row, end = first + index * rows // tiles, first + (index + 1) * rows // tiles
            source = (x, row * x_width + start, x_width)
            target = (out, row * width + panel * PANEL, width)
            # Each tile fetches its share of the next panel, so memory is read all the while.
            ahead = w.strides[0] + depth * w.strides[1] * index // tiles if tiles > 1 else _FAR
            tile(end - row, depth, source, weights, target, add, ahead, pace)


@kernel
def multiply_part(x: Floats, w: Panels, out: Floats, add: bool, part: Part) -> None:
    """Some rows and panels of out = x @ w, or += if `add`."""
    first, last, first_panel, last_panel = part
    rows, x_width, width, size = last - first, x.shape[1], out.shape[1], w.shape[1] * w.shape[2]
    apart = (last_panel - first_panel) // WIDE if rows <= WIDE_ROWS else 0
    for panel in range(first_panel, first_panel + apart):
        source, weights = (x, first * x_width, x_width), (w, panel * size, apart * size)
        target = (out, first * width + panel * PANEL, width)
        wide_tile(rows, w.shape[1], source, weights, target, add, apart * PANEL)
    rest = (first, last, first_panel + WIDE * apart, last_panel)
    slab = _slab_depth(w) if rows > ROWS else w.shape[1]
    for start in range(0, w.shape[1], slab):
        _multiply_slab(x, w, out, add or start > 0, rest, start, min(slab, w.shape[1] - start))


@kernel
def _divide(counters: WorkCounters, x: Floats, w: Panels) -> tuple[int, int, int]:
    """Blocks of rows, parts of each block, and the panels of which a part has a multiple."""
    row_bytes = _slab_depth(w) * (2 * BLOCK if w.itemsize == 1 else 4)
    block_rows = max(3, _BLOCK_BYTES // row_bytes // ROWS) * ROWS
    unit = WIDE if len(x) <= WIDE_ROWS else 1
    parts = min(-(-len(w) // unit), _PARTS_PER_THREAD * count_threads(counters))
    return -(-len(x) // block_rows), parts, unit


@kernel
def take_part(counters: WorkCounters, thread: int, x: Floats, w: Panels) -> bool:
    """As `take`, in a phase that computes x @ w."""
    blocks, parts, _ = _divide(counters, x, w)
    return take(counters, thread, blocks * parts)


@kernel
def current_part(counters: WorkCounters, thread: int, x: Floats, w: Panels) -> Part:
    """Parts begin large, so that reads are sequential, and end small, to even out the threads."""
    blocks, parts, unit = _divide(counters, x, w)
    block, part = divmod(current_item(counters, thread), parts)
    tiles, spare = -(-len(x) // ROWS), -(-len(w) // unit) - parts

    def start(part: int) -> int:
        return min(len(w), unit * (part + spare - spare * (parts - part) ** 2 // parts**2))

    first, last = block * tiles // blocks * ROWS, (block + 1) * tiles // blocks * ROWS
    return first, min(last, len(x)), start(part), start(part + 1)


@kernel
def multiply(
    counters: WorkCounters, thread: int, x: Floats, w: Panels, out: Floats, add: bool
) -> None:
    """A phase: out = x @ w, or += if `add`. For int8 weights, `x` must have been quantised."""
    while take_part(counters, thread, x, w):
        multiply_part(x, w, out, add, current_part(counters, thread, x, w))


@kernel
def linear(
    counters: WorkCounters, thread: int, x: Floats, w: Panels, out: Floats, add: bool
) -> None:
    multiply(counters, thread, x, w, out, add)
    wait(counters, thread)
