"""The one inner loop of every matrix product on the CPU, attention's included.

Each output is one chain of multiply-adds in order of depth. So a row's result is bit-identical
whatever other rows are computed with it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenwire_workers.kernels.cpu.compiler import PANEL, ROWS, intrinsic
from tokenwire_workers.kernels.cpu.vectors import (
    FLOATS,
    I32,
    emit_address,
    emit_load,
    emit_multiply_add,
    emit_splat,
    emit_store,
)

_CACHE_LINE = 64
_AHEAD = 16  # rows of a panel, for the prefetch


class _Matrix:
    """An operand given as (flat array, index of its first element, elements between rows)."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array, at, stride = cgutils.unpack_tuple(builder, value)
        self.dtype = kind[0].dtype
        self._builder = builder
        self._stride = context.cast(builder, stride, kind[2], types.intp)
        at = context.cast(builder, at, kind[1], types.intp)
        self._first = emit_address(context, builder, kind[0], array, at)

    def row(self, index: Any) -> Any:
        index = self._stride.type(index) if isinstance(index, int) else index
        return self._builder.gep(self._first, [self._builder.mul(index, self._stride)])


def _emit_prefetch(builder: Any, address: Any, span: int) -> None:
    bytes_pointer = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [bytes_pointer, I32, I32, I32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for line in range(0, span, _CACHE_LINE):
        start = builder.gep(builder.bitcast(address, bytes_pointer), [I32(line)])
        builder.call(prefetch, [start, I32(0), I32(3), I32(1)])  # read, keep close, data


def _emit_lead(builder: Any, step: Any, strands: Any, strand_rows: Any) -> Any:
    """How many rows ahead to prefetch. A strand that is about to end goes on in the next panel."""
    ahead = step.type(_AHEAD)
    # Never true of a strand shorter than the lead: the difference wraps round.
    ending = builder.icmp_unsigned(">=", step, builder.sub(strand_rows, ahead))
    other_strands = builder.sub(builder.mul(strands, strand_rows), strand_rows)
    return builder.select(ending, builder.add(ahead, other_strands), ahead)


def _emit_tile(
    builder: Any, rows: int, strands: Any, strand_rows: Any, operands: list[_Matrix], add: Any
) -> None:
    x, w, out = operands
    sums = [cgutils.alloca_once_value(builder, FLOATS([0.0] * PANEL)) for _ in range(rows)]
    with builder.if_then(add):
        for row, cell in enumerate(sums):
            builder.store(emit_load(builder, out.row(row)), cell)
    inputs = [x.row(row) for row in range(rows)]
    # The inner loop stays a loop: unrolled, LLVM hoists its loads and runs out of registers.
    with cgutils.for_range(builder, strand_rows) as step:
        lead = _emit_lead(builder, step.index, strands, strand_rows)
        with cgutils.for_range(builder, strands) as strand:
            index = builder.add(builder.mul(step.index, strands), strand.index)
            place = builder.add(builder.mul(strand.index, strand_rows), step.index)
            _emit_prefetch(builder, w.row(builder.add(place, lead)), PANEL * w.dtype.bitwidth // 8)
            weights = emit_load(builder, w.row(place), w.dtype)
            for start, cell in zip(inputs, sums, strict=True):
                factor = emit_splat(builder, builder.load(builder.gep(start, [index])))
                builder.store(emit_multiply_add(builder, factor, weights, builder.load(cell)), cell)
    for row, cell in enumerate(sums):
        emit_store(builder, out.row(row), builder.load(cell))


@intrinsic
def tile(
    typing: Any, rows: Any, depth: Any, strand_rows: Any, x: Any, w: Any, out: Any, add: Any
) -> Any:
    """out[:rows, :PANEL] = x[:rows, :depth] @ w[:depth, :PANEL], or += if `add`. rows <= ROWS.

    `w` is stored as strands of `strand_rows` rows each, one after the other: of n strands, strand
    s holds rows s, s + n, s + 2n and so on. With `strand_rows` 1, the rows are simply in order.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        operands = [_Matrix(context, builder, signature.args[i], args[i]) for i in (3, 4, 5)]
        strands = builder.udiv(args[1], args[2])
        # A loop for each height, so that all its sums stay in registers.
        for height in range(1, ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], args[0].type(height))):
                _emit_tile(builder, height, strands, args[2], operands, args[6])

    return types.void(types.intp, types.intp, types.intp, x, w, out, types.boolean), emit
