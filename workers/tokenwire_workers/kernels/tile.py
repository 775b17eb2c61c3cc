"""The one inner loop of every matrix product on the CPU, attention's included.

Each output is one chain of multiply-adds in order of depth. So a row's result is bit-identical
whatever other rows are computed with it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenwire_workers.kernels.compiler import PANEL, ROWS, intrinsic
from tokenwire_workers.kernels.vectors import (
    FLOATS,
    I32,
    emit_address,
    emit_load,
    emit_multiply_add,
    emit_splat,
    emit_store,
)

_CACHE_LINE = 64
_PREFETCH_BYTES = 2048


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
        ahead = builder.gep(builder.bitcast(address, bytes_pointer), [I32(_PREFETCH_BYTES + line)])
        builder.call(prefetch, [ahead, I32(0), I32(3), I32(1)])  # read, keep close, data


def _emit_tile(
    builder: Any, rows: int, depth: Any, x: _Matrix, w: _Matrix, out: _Matrix, add: Any
) -> None:
    sums = [cgutils.alloca_once_value(builder, FLOATS([0.0] * PANEL)) for _ in range(rows)]
    with builder.if_then(add):
        for row, cell in enumerate(sums):
            builder.store(emit_load(builder, out.row(row)), cell)
    inputs = [x.row(row) for row in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        address = w.row(loop.index)
        _emit_prefetch(builder, address, PANEL * w.dtype.bitwidth // 8)
        weights = emit_load(builder, address, w.dtype)
        for start, cell in zip(inputs, sums, strict=True):
            factor = emit_splat(builder, builder.load(builder.gep(start, [loop.index])))
            builder.store(emit_multiply_add(builder, factor, weights, builder.load(cell)), cell)
    for row, cell in enumerate(sums):
        emit_store(builder, out.row(row), builder.load(cell))


@intrinsic
def tile(typing: Any, rows: Any, depth: Any, x: Any, w: Any, out: Any, add: Any) -> Any:
    """out[:rows, :PANEL] = x[:rows, :depth] @ w[:depth, :PANEL], or += if `add`. rows <= ROWS."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        operands = [_Matrix(context, builder, signature.args[i], args[i]) for i in (2, 3, 4)]
        # A loop for each height, so that all its sums stay in registers.
        for height in range(1, ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], args[0].type(height))):
                _emit_tile(builder, height, args[1], *operands, args[5])  # type: ignore[call-arg]

    return types.void(types.intp, types.intp, x, w, out, types.boolean), emit
