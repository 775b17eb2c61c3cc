"""The tile for int8 weights and int16 activations, as `int8.py` lays them out.

A block's sum is an exact integer, and blocks are scaled and added in order. So a row's result is
bit-identical whatever other rows and panels are computed with it.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tokenwire_workers.kernels.cpu.compiler import FEATURES, PANEL
from tokenwire_workers.kernels.cpu.int8 import BLOCK, BLOCK_BYTES
from tokenwire_workers.kernels.cpu.operands import CACHE_LINE, MovingAddress, Operands, emit_pinned
from tokenwire_workers.kernels.cpu.vectors import (
    FLOATS,
    I32,
    INTS,
    emit_call,
    emit_join,
    emit_lanes,
    emit_load,
    emit_multiply_add,
    emit_splat,
    emit_store,
)

# Each is one register: half of a panel's outputs, or a pair of inputs for each of them.
_SUMS = ir.VectorType(I32, PANEL // 2)
_PAIRS = ir.VectorType(ir.IntType(16), PANEL)
_STORED_PAIRS = ir.VectorType(ir.IntType(8), PANEL)
_BITS = 16 * PANEL
# For registers of that size: the feature with a dot product, and an older one with its instruction.
_VNNI, _EXTENSION, _MULTIPLY_ADD = {
    512: ("+avx512vnni", "+avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    256: ("+avxvnni", "+avx2", "llvm.x86.avx2.pmadd.wd"),
}[_BITS]


def _emit_dot(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Add the two products of each pair to its sum, if there is one yet."""
    if sums is not None and _VNNI in FEATURES:
        # The saturating form, though no sum gets that far: LLVM would split the plain one in two.
        a, b = builder.bitcast(a, _SUMS), builder.bitcast(b, _SUMS)
        return emit_call(builder, f"llvm.x86.avx512.vpdpwssds.{_BITS}", _SUMS, sums, a, b)
    if _EXTENSION in FEATURES:
        dots = emit_call(builder, _MULTIPLY_ADD, _SUMS, a, b)
    else:
        products = builder.mul(builder.sext(a, INTS), builder.sext(b, INTS))
        dots = builder.add(*(emit_lanes(builder, products, range(i, PANEL, 2)) for i in (0, 1)))
    return dots if sums is None else builder.add(sums, dots)


def _emit_block(builder: Any, tile: Operands, x: list[MovingAddress]) -> list[list[list[Any]]]:
    """The sums of one block, by panel, row and half."""
    sums = [[[None, None] for _ in x] for _ in tile.panels]
    for pair in range(BLOCK // 2):
        for panel, of_panel in zip(tile.panels, sums, strict=True):
            weights = []
            for offset in (2 * pair * PANEL, (2 * pair + 1) * PANEL):
                if offset % CACHE_LINE == 0:
                    panel.emit_fetch(offset)
                address = builder.bitcast(panel.weights.at(offset), _STORED_PAIRS.as_pointer())
                weights.append(builder.sext(builder.load(address, align=1), _PAIRS))
            for row, halves in zip(x, of_panel, strict=True):
                two = builder.load(builder.bitcast(row.at(pair), I32.as_pointer()))
                factors = builder.bitcast(emit_splat(builder, two, _SUMS), _PAIRS)
                for half in (0, 1):
                    more = _emit_dot(builder, factors, weights[half], halves[half])
                    halves[half] = emit_pinned(builder, more)
    return sums


def emit_int8_tile(builder: Any, tile: Operands) -> None:
    x, zeros = [MovingAddress(builder, row) for row in tile.x[:-1]], FLOATS([0.0] * PANEL)
    totals = [[cgutils.alloca_once_value(builder, zeros) for _ in x] for _ in tile.panels]
    with cgutils.for_range(builder, tile.depth):
        block = _emit_block(builder, tile, x)
        for panel, sums, cells in zip(tile.panels, block, totals, strict=True):
            panel.emit_fetch(BLOCK * PANEL)
            scales = emit_load(builder, panel.weights.at(BLOCK * PANEL), tile.dtype)
            for halves, cell in zip(sums, cells, strict=True):
                floats = builder.sitofp(emit_join(builder, *halves), FLOATS)
                builder.store(emit_multiply_add(builder, floats, scales, builder.load(cell)), cell)
            panel.weights.advance(BLOCK_BYTES)
        for row in x:
            row.advance(BLOCK // 2)
    for panel, cells in zip(tile.panels, totals, strict=True):
        for end, address, cell in zip(tile.x[1:], panel.out, cells, strict=True):
            scale = emit_splat(builder, builder.load(builder.gep(end, [I32(-1)])))
            before = builder.select(tile.add, emit_load(builder, address), zeros)
            emit_store(
                builder, address, emit_multiply_add(builder, builder.load(cell), scale, before)
            )
