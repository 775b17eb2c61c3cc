"""Top-k, top-p and min-p on the CPU, in a few passes and with no sort."""

import numpy as np
from numpy.typing import NDArray

from tokenwire_workers.kernels.cpu.compiler import kernel
from tokenwire_workers.kernels.cpu.linear import Floats

Bits = NDArray[np.int32]

_DIGIT = 10  # a float from 0 to 1 has 30 bits, and they order as the number does
_MASK = 2**_DIGIT - 1


@kernel
def _threshold(
    bits: Bits, by_weight: bool, target: float, spare: Bits, totals: NDArray[np.float64]
) -> int:
    """The highest value from which upwards the count or weight is `target`, digit by digit."""
    count = len(bits)
    for shift in range(2 * _DIGIT, -1, -_DIGIT):
        totals[:] = 0
        weights = bits.view(np.float32)
        for i in range(count):
            totals[(bits[i] >> shift) & _MASK] += weights[i] if by_weight else 1
        digit = lowest_used = _MASK
        while digit >= 0 and totals[digit] < target:
            lowest_used = digit if totals[digit] else lowest_used
            target -= totals[digit]
            digit -= 1
        if digit < 0:  # rounding left some over
            digit, target = lowest_used, totals[lowest_used]
        kept = 0
        for i in range(count):
            if (bits[i] >> shift) & _MASK == digit:
                spare[kept] = bits[i]
                kept += 1
        bits, count = spare, kept
    return int(bits[0])


@kernel
def _drop_below(bits: Bits, least: int) -> None:
    for i in range(len(bits)):
        bits[i] = bits[i] if bits[i] >= least else 0


def truncate(weights: Floats, top_k: int, top_p: float, min_p: float) -> None:
    """Zero what the three cut off from a row whose highest weight is 1. Ties are kept."""
    bits = weights.view(np.int32)
    scratch = np.zeros_like(bits), np.empty(_MASK + 1)
    if 0 < top_k < len(bits):
        _drop_below(bits, _threshold(bits, False, float(top_k), *scratch))
    if top_p < 1:
        _drop_below(bits, _threshold(bits, True, top_p * float(weights.sum()), *scratch))
    if min_p:
        _drop_below(bits, int(np.float32(min_p).view(np.int32)))
