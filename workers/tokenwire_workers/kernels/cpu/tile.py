"""The inner loop of every matrix product on the CPU, attention's included."""

from functools import partial
from typing import Any

from numba import types

from tokenwire_workers.kernels.cpu.compiler import ROWS, WIDE, WIDE_ROWS, intrinsic
from tokenwire_workers.kernels.cpu.float_tile import emit_float_tile
from tokenwire_workers.kernels.cpu.int8_tile import emit_int8_tile
from tokenwire_workers.kernels.cpu.operands import Operands, Panel, emit_rows


def _emit_tile(context: Any, builder: Any, signature: Any, args: Any, wide: bool) -> None:
    """A loop for each height, so that all its sums stay in registers."""
    rows, depth, x, w, out, add, *rest = args
    _, _, x_kind, w_kind, out_kind, *_ = signature.args
    dtype = w_kind[0].dtype
    emit = emit_int8_tile if dtype == types.int8 else emit_float_tile
    for height in range(1, (WIDE_ROWS if wide else ROWS) + 1):
        with builder.if_then(builder.icmp_signed("==", rows, rows.type(height))):
            outputs, panels = emit_rows(context, builder, out_kind, out, height), []
            for weights in emit_rows(context, builder, w_kind, w, WIDE if wide else 1):
                panels.append(Panel(builder, weights, outputs, None if wide else rest))
                outputs = [builder.gep(row, [rest[0]]) for row in outputs]
            inputs = emit_rows(context, builder, x_kind, x, height + 1)
            emit(builder, Operands(depth, inputs, panels, dtype, add))


@intrinsic
def tile(
    typing: Any, rows: Any, depth: Any, x: Any, w: Any, out: Any, add: Any, ahead: Any, pace: Any
) -> Any:
    """out[:rows, :PANEL] = x[:rows, :depth] @ w[:depth, :PANEL], or += if `add`. rows <= ROWS.

    Each matrix is (array, flat index of its first element, elements between rows), but for `w`
    the last is between panels. For each cache line of `w`, the tile has another fetched: first
    that `ahead` bytes from the start of `w`, and then each `pace` bytes further.
    """
    size = types.intp
    signature = types.void(size, size, x, w, out, types.boolean, size, size)
    return signature, partial(_emit_tile, wide=False)


@intrinsic
def wide_tile(
    typing: Any, rows: Any, depth: Any, x: Any, w: Any, out: Any, add: Any, apart: Any
) -> Any:
    """A `tile` of each of WIDE panels, whose outputs begin `apart` columns apart.

    It is for up to WIDE_ROWS rows. So few wait for memory, and a core draws more from that when
    it reads several places at once.
    """
    size = types.intp
    signature = types.void(size, size, x, w, out, types.boolean, size)
    return signature, partial(_emit_tile, wide=True)
