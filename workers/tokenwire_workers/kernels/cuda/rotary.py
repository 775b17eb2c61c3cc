"""Normalises and rotates a step's queries and keys on CUDA: one launch, in place."""

import torch
import triton
import triton.language as tl

_TILE_HEADS = 16


@triton.jit  # type: ignore[untyped-decorator]
def _rotate(
    states: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norms: tl.tensor | None,
    epsilon: tl.constexpr,
    row_stride: tl.constexpr,
    heads: tl.constexpr,
    half: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_half: tl.constexpr,
) -> None:
    """Some heads of one row. Each lane of a head's first half turns with that of its second."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, tile_half)[None, :]
    head = tl.program_id(1) * tile_heads + tl.arange(0, tile_heads)[:, None]
    real, cell = (head < heads) & (lane < half), head * 2 * half + lane
    at = states + row * row_stride + cell
    x, y = tl.load(at, real, 0.0).to(tl.float32), tl.load(at + half, real, 0.0).to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * half) + epsilon)[:, None]
        x *= scale * tl.load(norms + cell, real, 0.0).to(tl.float32)
        y *= scale * tl.load(norms + cell + half, real, 0.0).to(tl.float32)
    cosine = tl.load(cos + row * 2 * half + lane, lane < half, 0.0).to(tl.float32)
    sine = tl.load(sin + row * 2 * half + lane, lane < half, 0.0).to(tl.float32)
    tl.store(at, (x * cosine - y * sine).to(states.dtype.element_ty), real)
    tl.store(at + half, (y * cosine + x * sine).to(states.dtype.element_ty), real)


def rotate(
    states: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    norms: torch.Tensor | None,
    epsilon: float,
) -> None:
    """`states` is [rows, heads, head_dim], `cos` [rows, head_dim], `norms` [heads, head_dim]."""
    rows, heads, head_dim = states.shape
    _rotate[rows, triton.cdiv(heads, _TILE_HEADS)](
        *(states, cos.contiguous(), sin.contiguous(), norms),
        *(epsilon, states.stride(0), heads, head_dim // 2),
        tile_heads=_TILE_HEADS,
        tile_half=triton.next_power_of_2(head_dim // 2),
    )
