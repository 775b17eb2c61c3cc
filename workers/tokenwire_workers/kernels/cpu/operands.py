"""What the code of a tile is emitted from, and the means to keep LLVM from rearranging it."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenwire_workers.kernels.cpu.compiler import FEATURES, PANEL
from tokenwire_workers.kernels.cpu.vectors import (
    I32,
    emit_address,
    emit_call,
    emit_halves,
    emit_join,
)

CACHE_LINE = 64
_NEAR = 1536  # bytes ahead, for a fetch into the L1 cache
_BYTES = ir.IntType(8).as_pointer()


def _emit_opaque(builder: Any, value: Any, register: str) -> Any:
    """The same value, through an empty instruction that LLVM can neither see into nor move."""
    kind = ir.FunctionType(value.type, [value.type])
    return builder.asm(kind, "", f"={register},0,~{{memory}}", [value], side_effect=True)


def emit_pinned(builder: Any, sums: Any) -> Any:
    """Have these sums complete here. Else LLVM loads far ahead, and runs out of registers."""
    if "+avx2" not in FEATURES:  # the name and the size of a register are x86's
        return sums
    if sums.type.count == PANEL:
        return emit_join(
            builder, *(emit_pinned(builder, half) for half in emit_halves(builder, sums))
        )
    return _emit_opaque(builder, sums, "v")


class MovingAddress:
    """An address that a loop moves on. LLVM would keep one for each offset that is read from it."""

    def __init__(self, builder: Any, address: Any) -> None:
        self._builder = builder
        self._cell = cgutils.alloca_once_value(builder, address)

    def at(self, offset: int) -> Any:
        return self._builder.gep(self._builder.load(self._cell), [I32(offset)])

    def advance(self, elements: Any) -> None:
        elements = I32(elements) if isinstance(elements, int) else elements
        moved = self._builder.gep(self._builder.load(self._cell), [elements])
        self._builder.store(_emit_opaque(self._builder, moved, "r"), self._cell)


def emit_rows(context: Any, builder: Any, kind: Any, matrix: Any, count: int) -> list[Any]:
    """Where rows begin, given a kernel's (array, flat index of the first, elements between)."""
    array, at, stride = cgutils.unpack_tuple(builder, matrix)
    at = context.cast(builder, at, kind[1], types.intp)
    stride = context.cast(builder, stride, kind[2], types.intp)
    first = emit_address(context, builder, kind[0], array, at)
    return [builder.gep(first, [builder.mul(stride, stride.type(row))]) for row in range(count)]


def _emit_prefetch(builder: Any, address: Any, cache: int) -> None:
    read, locality, data = I32(0), I32(4 - cache), I32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, locality, data)


class Panel:
    """A panel of weights that is read from its start, and the rows of outputs that it gives."""

    def __init__(self, builder: Any, weights: Any, out: list[Any], later: Any = None) -> None:
        """`later` is other memory to fetch meanwhile: bytes from `weights`, and bytes at a time."""
        self.weights, self.out = MovingAddress(builder, weights), out
        self._builder, self._later = builder, None
        if later:
            ahead, self._pace = later
            self._later = MovingAddress(
                builder, builder.gep(builder.bitcast(weights, _BYTES), [ahead])
            )

    def emit_fetch(self, offset: int) -> None:
        """For the cache line at `offset` from the cursor, ask for one that is needed later."""
        if self._later:
            _emit_prefetch(self._builder, self._later.at(0), cache=2)
            self._later.advance(self._pace)
        else:
            line = self._builder.bitcast(self.weights.at(offset), _BYTES)
            _emit_prefetch(self._builder, self._builder.gep(line, [I32(_NEAR)]), cache=1)


class Operands(NamedTuple):
    """Those of a tile, whose numbers of rows and panels are known when it is compiled."""

    depth: Any  # rows of a panel, or its blocks if it is int8
    x: list[Any]  # where each row begins, and where the last one ends
    panels: list[Panel]
    dtype: Any  # of the panels
    add: Any
