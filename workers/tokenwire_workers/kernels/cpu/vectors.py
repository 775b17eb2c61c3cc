"""A vector of PANEL float32 lanes for kernels, on LLVM's portable vector types.

Each lane is computed alone and lanes are combined in a fixed order, so no result depends on how
the compiler chose to vectorise a loop.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import models, overload, register_model
from numpy.typing import NDArray

from tokenwire_workers.kernels.cpu.compiler import PANEL, intrinsic, kernel

# Numba has no 16-bit floats, so their bits travel in arrays of an integer type, one for each.
BFLOAT16_BITS = np.dtype(np.uint16)
FLOAT16_BITS = np.dtype(np.int16)

I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), PANEL)
INTS = ir.VectorType(I32, PANEL)


class _Vector(types.Type):  # type: ignore[misc]
    """Numba's type for PANEL float32 lanes."""

    def __init__(self) -> None:
        super().__init__(name="Vector")


_VECTOR = _Vector()
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emit_address(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [at])


def emit_load(builder: Any, address: Any, dtype: Any = types.float32) -> Any:
    """PANEL values of any stored type, widened to float32."""
    if dtype == types.float32:
        return builder.load(builder.bitcast(address, FLOATS.as_pointer()), align=4)
    if dtype == from_dtype(FLOAT16_BITS):
        halves = ir.VectorType(ir.HalfType(), PANEL)
        narrow = builder.load(builder.bitcast(address, halves.as_pointer()), align=2)
        return builder.fpext(narrow, FLOATS)
    assert dtype in (from_dtype(BFLOAT16_BITS), types.int8)  # int8 blocks have bfloat16 scales
    # A word holds lane i and lane i + PANEL / 2, so a shift and a mask widen them with no shuffle.
    words = ir.VectorType(I32, PANEL // 2)
    pairs = builder.load(builder.bitcast(address, words.as_pointer()), align=2)
    low = builder.shl(pairs, words([16] * words.count))
    high = builder.and_(pairs, words([-(1 << 16)] * words.count))
    return builder.bitcast(emit_join(builder, low, high), FLOATS)


def emit_store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(address, FLOATS.as_pointer()), align=4)


def emit_splat(builder: Any, scalar: Any, kind: Any = FLOATS) -> Any:
    first = builder.insert_element(kind(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, kind.count)([0] * kind.count))


def emit_lanes(builder: Any, vector: Any, lanes: range) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))


def emit_halves(builder: Any, vector: Any) -> list[Any]:
    return [emit_lanes(builder, vector, range(at, at + PANEL // 2)) for at in (0, PANEL // 2)]


def emit_join(builder: Any, low: Any, high: Any) -> Any:
    return builder.shuffle_vector(low, high, INTS(list(range(PANEL))))


def emit_call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    """Call one of LLVM's own functions."""
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{PANEL}f32", FLOATS, a, b, c)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def load(typing: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(builder, emit_address(context, builder, array, *args), array.dtype)

    return _VECTOR(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store(builder, emit_address(context, builder, array, *args[:2]), args[2])

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def store_one(typing: Any, array: Any, at: Any, scalar: Any) -> Any:
    """One value, into an array of float32 or of float16's bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = args[2]
        if array.dtype == from_dtype(FLOAT16_BITS):
            value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))
        builder.store(value, emit_address(context, builder, array, *args[:2]))

    return types.void(array, types.intp, types.float32), emit


@intrinsic
def lane_of(typing: Any, vector: Any, lane: Any) -> Any:
    signature = types.float32(vector, types.intp)
    return signature, lambda context, builder, _, args: builder.extract_element(*args)


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    return _VECTOR(types.float32), lambda context, builder, _, args: emit_splat(builder, *args)


@kernel
def scale_into(target: NDArray[np.float32], source: NDArray[np.float32], factor: float) -> None:
    """Counting from 0 spares the checks for negative indices, which keep a loop scalar."""
    for i in range(len(source)):
        target[i] = source[i] * np.float32(factor)


def _lanewise(combine: Callable[..., Any]) -> Callable[..., Any]:
    @intrinsic
    def operation(typing: Any, a: Any, b: Any) -> Any:
        return _VECTOR(a, b), lambda context, builder, _, args: combine(builder, *args)

    return operation


def _across_lanes(combine: Callable[..., Any]) -> Callable[..., Any]:
    @intrinsic
    def operation(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value, half = args[0], PANEL // 2
            while half:
                partners = INTS([lane ^ half for lane in range(PANEL)])
                value = combine(builder, value, builder.shuffle_vector(value, value, partners))
                half //= 2
            return builder.extract_element(value, I32(0))

        return types.float32(vector), emit

    return operation


def _define_operator(symbol: Callable[..., Any], combine: Callable[..., Any]) -> None:
    operation = _lanewise(combine)
    overload(symbol)(lambda a, b: (lambda a, b: operation(a, b)) if a == b == _VECTOR else None)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
maximum = _lanewise(_emit_maximum)
total = _across_lanes(ir.IRBuilder.fadd)
largest = _across_lanes(_emit_maximum)

_EXP_RANGE = 80.0  # below its negative the result is exactly 0, and never a slow subnormal
_EXP_TERMS = 8
_LN2_HIGH = 0.693359375  # ln 2 in two parts, of which this one multiplies without rounding
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves an integer's biased exponent in the low bits


@intrinsic
def exp(typing: Any, vector: Any) -> Any:
    """e to the x as 2 to the n times a short series. NaN stays NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def constant(value: float) -> Any:
            return FLOATS([value] * PANEL)

        limit = constant(_EXP_RANGE)
        x = builder.select(builder.fcmp_ordered(">", args[0], limit), limit, args[0])
        rounded = emit_multiply_add(builder, x, constant(1 / math.log(2)), constant(_ROUNDER))
        n = builder.fsub(rounded, constant(_ROUNDER))
        rest = emit_multiply_add(builder, n, constant(-_LN2_HIGH), x)
        rest = emit_multiply_add(builder, n, constant(_LN2_HIGH - math.log(2)), rest)
        series = constant(1 / math.factorial(_EXP_TERMS - 1))
        for term in reversed(range(_EXP_TERMS - 1)):
            series = emit_multiply_add(builder, series, rest, constant(1 / math.factorial(term)))
        power = builder.shl(builder.bitcast(rounded, INTS), INTS([23] * PANEL))
        value = builder.fmul(series, builder.bitcast(power, FLOATS))
        vanishes = builder.fcmp_ordered("<", x, constant(-_EXP_RANGE))
        return builder.select(vanishes, constant(0.0), value)

    return _VECTOR(vector), emit
