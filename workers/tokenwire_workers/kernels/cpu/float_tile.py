"""The tile for weights in a float type.

Each output is one chain of multiply-adds in order of depth. So a row's result is bit-identical
whatever other rows and panels are computed with it.
"""

from typing import Any

from numba.core import cgutils

from tokenwire_workers.kernels.cpu.compiler import PANEL
from tokenwire_workers.kernels.cpu.operands import CACHE_LINE, MovingAddress, Operands, emit_pinned
from tokenwire_workers.kernels.cpu.vectors import (
    FLOATS,
    emit_load,
    emit_multiply_add,
    emit_splat,
    emit_store,
)

_UNROLL = 8


def _emit_steps(
    builder: Any, tile: Operands, x: list[MovingAddress], sums: list[list[Any]], count: int
) -> None:
    line = CACHE_LINE * 8 // tile.dtype.bitwidth  # in weights
    for step in range(count):
        for panel, cells in zip(tile.panels, sums, strict=True):
            for offset in range(step * PANEL, (step + 1) * PANEL):
                if offset % line == 0:
                    panel.emit_fetch(offset)
            weights = emit_load(builder, panel.weights.at(step * PANEL), tile.dtype)
            for row, cell in zip(x, cells, strict=True):
                factor = emit_splat(builder, builder.load(row.at(step)))
                more = emit_multiply_add(builder, factor, weights, builder.load(cell))
                builder.store(emit_pinned(builder, more), cell)
    for panel in tile.panels:
        panel.weights.advance(count * PANEL)
    for row in x:
        row.advance(count)


def emit_float_tile(builder: Any, tile: Operands) -> None:
    x, zeros = [MovingAddress(builder, row) for row in tile.x[:-1]], FLOATS([0.0] * PANEL)
    sums = [[cgutils.alloca_once_value(builder, zeros) for _ in x] for _ in tile.panels]
    outputs = [
        each
        for panel, cells in zip(tile.panels, sums, strict=True)
        for each in zip(panel.out, cells, strict=True)
    ]
    with builder.if_then(tile.add):
        for address, cell in outputs:
            builder.store(emit_load(builder, address), cell)
    unroll = tile.depth.type(_UNROLL)
    with cgutils.for_range(builder, builder.udiv(tile.depth, unroll)):
        _emit_steps(builder, tile, x, sums, _UNROLL)
    with cgutils.for_range(builder, builder.urem(tile.depth, unroll)):
        _emit_steps(builder, tile, x, sums, 1)
    for address, cell in outputs:
        emit_store(builder, address, builder.load(cell))
