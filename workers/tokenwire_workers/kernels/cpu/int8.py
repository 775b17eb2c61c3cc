"""The int8 format of weights, and the int16 form of the activations that they multiply.

A panel is a run of blocks. A block holds BLOCK inputs of PANEL outputs, as [BLOCK / 2, PANEL, 2]
bytes, and then each output's scale in bfloat16. Activations keep 16 bits, since a few of them are
often a thousand times the rest.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from tokenwire_workers.kernels.cpu.compiler import PANEL, intrinsic, kernel
from tokenwire_workers.kernels.cpu.vectors import (
    FLOATS,
    INTS,
    emit_address,
    lane_of,
    largest,
    load,
    maximum,
    splat,
    total,
)

BLOCK = 32  # inputs that share a scale
BLOCK_BYTES = (BLOCK + 2) * PANEL

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LEAST_PEAK = 1e-30


def count_blocks(inputs: int) -> int:
    return -(-inputs // BLOCK)


def quantise_panels(weight: torch.Tensor, into: NDArray[np.int8]) -> None:
    """`weight` is the rows of the panels in `into`, of which the last may lack some."""
    panels, blocks, _ = into.shape
    padding = (0, blocks * BLOCK - weight.shape[1], 0, panels * PANEL - len(weight))
    values = torch.nn.functional.pad(weight.float(), padding).view(panels, PANEL, blocks, BLOCK)
    # Raised by bfloat16's widest rounding, so that no weight comes out beyond 127.
    peaks = values.abs().amax(-1, keepdim=True).clamp_(min=_LEAST_PEAK)
    scales = (peaks * (1 + 2**-8) / 127.49).bfloat16()
    pairs = (values / scales).round_().to(torch.int8).view(torch.int16)
    target = torch.from_numpy(into).view(torch.int16).view(panels, blocks, -1, PANEL)
    target[:, :, :-1] = pairs.permute(0, 2, 3, 1)
    # Interleaved, as `emit_load` reads them.
    interleaved = scales.view(torch.int16).view(panels, 2, PANEL // 2, blocks).permute(0, 3, 2, 1)
    target[:, :, -1] = interleaved.flatten(2)


@kernel
def read_weight(panel: NDArray[Any], lane: int, column: int) -> float:
    block, within = divmod(column, BLOCK)
    steps = panel[block, within // 2 * 2 * PANEL + 2 * lane + within % 2]
    return float(steps * lane_of(load(panel, block * BLOCK_BYTES + BLOCK * PANEL), lane))


@intrinsic
def _store_rounded(typing: Any, row: Any, at: Any, vector: Any) -> Any:
    """Write a vector as int16, taking the row for an array of those."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shorts = ir.VectorType(ir.IntType(16), PANEL)
        rounded = builder.bitcast(builder.fadd(args[2], FLOATS([_ROUNDER] * PANEL)), INTS)
        first = emit_address(context, builder, row, args[0], args[1].type(0))
        address = builder.gep(builder.bitcast(first, shorts.element.as_pointer()), [args[1]])
        target = builder.bitcast(address, shorts.as_pointer())
        builder.store(builder.trunc(rounded, shorts), target, align=2)

    return types.void(row, types.intp, vector), emit


@kernel
def quantise_row(row: NDArray[np.float32], width: int) -> None:
    """In place: `width` floats become int16 at the row's start, and its last cell their scale."""
    peaks, poison = splat(_LEAST_PEAK), splat(0)
    for i in range(0, width, PANEL):
        values = load(row, i)
        peaks = maximum(maximum(values, splat(0) - values), peaks)
        poison = poison + values * splat(0)  # integers have no NaN, so the scale must carry it
    factor = splat(32767 / largest(peaks))
    for i in range(0, width, PANEL):
        _store_rounded(row, i, load(row, i) * factor)
    row[-1] = largest(peaks) / 32767 + total(poison)
