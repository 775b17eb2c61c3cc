"""Cuts long contexts into parts that attend side by side, and merges the parts' softmaxes.

A CUDA graph fixes the grid, so each program works out the cuts from the lengths on the device.
"""

import torch
import triton
import triton.language as tl

# A step with more blocks has enough of them to keep the GPU busy, and isn't split.
_MAX_BLOCKS = tl.constexpr(32)
_MIN_KEYS = tl.constexpr(256)  # of a part: fewer wouldn't pay for the merge
_MIN_SHARES, _MAX_SHARES = 8, 64
_WAVES = 2  # programs for each multiprocessor, so that one computes while the other loads
_MERGED_LANES = 128


def count_shares(multiprocessors: int, blocks: int, programs_per_part: int, window: int) -> int:
    """The most parts that a step's long contexts have between them, or 0 if it isn't split."""
    if not multiprocessors or blocks > _MAX_BLOCKS.value or 0 < window < 2 * _MIN_KEYS.value:
        return 0
    return min(max(_WAVES * multiprocessors // programs_per_part, _MIN_SHARES), _MAX_SHARES)


@triton.jit  # type: ignore[untyped-decorator]
def count_parts(
    blocks: tl.tensor,
    block_count: int,
    positions: tl.tensor,
    window: tl.constexpr,
    shares: tl.constexpr,
) -> tl.tensor:
    """For each block, in proportion to the keys that it reads. One that only pads has none."""
    index = tl.arange(0, _MAX_BLOCKS)
    first_row = tl.load(blocks + 3 * index, index < block_count, 0)
    tokens = tl.load(blocks + 3 * index + 1, index < block_count, 0)
    earlier = tl.load(positions + first_row, tokens > 0, 0)
    if window:
        earlier = tl.minimum(earlier, window - 1)
    keys = (earlier + tokens).to(tl.int32)
    fair = keys * shares // tl.maximum(tl.sum(keys, 0), 1)
    return tl.where(tokens > 0, tl.maximum(1, tl.minimum(fair, keys // _MIN_KEYS)), 0)


@triton.jit  # type: ignore[untyped-decorator]
def find_part(counts: tl.tensor, program: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A program's block, and which part of it. One that is left over gets a block past the end."""
    passed = tl.cumsum(counts, 0) <= program
    return tl.sum(passed.to(tl.int32), 0), program - tl.sum(tl.where(passed, counts, 0), 0)


@triton.jit  # type: ignore[untyped-decorator]
def find_shares(counts: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A block's first share of the scratch memory, and its parts. Only split blocks take any."""
    index = tl.arange(0, _MAX_BLOCKS)
    first = tl.sum(tl.where((index < block) & (counts > 1), counts, 0), 0)
    return first, tl.sum(tl.where(index == block, counts, 0), 0)


@triton.jit(do_not_specialize=["blocks", "block_count", "positions"])  # type: ignore[untyped-decorator]
def _merge(
    partials: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    block_count: int,
    positions: tl.tensor,
    window: tl.constexpr,
    shares: tl.constexpr,
    kv_heads: tl.constexpr,
    queries: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    tile_parts: tl.constexpr,
    tile_dim: tl.constexpr,
) -> None:
    """Some lanes of one head of one row."""
    row, head = tl.program_id(0), tl.program_id(1)
    index = tl.arange(0, _MAX_BLOCKS)
    token = row - tl.load(blocks + 3 * index, index < block_count, 0)
    holds = (token >= 0) & (token < tl.load(blocks + 3 * index + 1, index < block_count, 0))
    counts = count_parts(blocks, block_count, positions, window, shares)
    first, parts = find_shares(counts, tl.max(tl.where(holds, index, -1), 0))
    if parts < 2:  # its result is written already, or the row only pads a CUDA graph's shape
        return
    query = tl.sum(tl.where(holds, token, 0), 0) * group + head % group
    part, lane = tl.arange(0, tile_parts), tl.program_id(2) * tile_dim + tl.arange(0, tile_dim)
    state = partials + (((first + part) * kv_heads + head // group) * queries + query) * (
        head_dim + 2
    )
    peak = tl.load(state + head_dim, part < parts, float("-inf"))
    mass = tl.load(state + head_dim + 1, part < parts, 0.0)
    written = (part[:, None] < parts) & (lane[None, :] < head_dim)
    sums = tl.load(state[:, None] + lane[None, :], written, 0.0)
    rescale = tl.exp(peak - tl.max(peak, 0))
    merged = tl.sum(sums * rescale[:, None], 0) / tl.sum(mass * rescale, 0)
    target = out + (row * kv_heads * group + head) * head_dim + lane
    tl.store(target, merged.to(out.dtype.element_ty), lane < head_dim)


def merge(
    partials: torch.Tensor,
    out: torch.Tensor,
    blocks: torch.Tensor,
    positions: torch.Tensor,
    window: int,
) -> None:
    """`partials` is [shares, key heads, queries, head_dim + 2]: sums, then peak and mass."""
    shares, kv_heads, queries, _ = partials.shape
    rows, heads, head_dim = out.shape
    tile_dim = min(_MERGED_LANES, triton.next_power_of_2(head_dim))
    _merge[rows, heads, triton.cdiv(head_dim, tile_dim)](
        *(partials, out, blocks, len(blocks), positions),
        *(window, shares, kv_heads, queries, heads // kv_heads, head_dim),
        tile_parts=triton.next_power_of_2(shares),
        tile_dim=tile_dim,
    )
