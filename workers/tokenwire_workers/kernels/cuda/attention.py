"""Causal attention over the paged cache on CUDA: one launch for the whole batch."""

import torch
import triton
import triton.language as tl

from tokenwire_workers.batch import PAGE
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.kernels.cuda.split import (
    count_parts,
    count_shares,
    find_part,
    find_shares,
    merge,
)

_QUERIES = 64  # rows of a program: its tokens times the heads that share a key head
_TILE_CELLS = 64 * 256  # of queries: wider heads share a block out among more programs
_TILE_BYTES = 2**14  # of keys read at a time


def block_tokens(group: int) -> int:
    return max(1, _QUERIES // group)


# These vary with the step's size. Compiling a variant for each would stall the streams.
_VARYING = ["blocks", "block_count", "positions", "pages", "token_stride", "head_stride"]


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    partials: tl.tensor | None,
    blocks: tl.tensor,
    block_count: int,
    positions: tl.tensor,
    pages: tl.tensor,
    token_stride: int,
    head_stride: int,
    scale: tl.constexpr,
    window: tl.constexpr,
    softcap: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    page_tokens: tl.constexpr,
    shares: tl.constexpr,
    queries: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dim: tl.constexpr,
) -> None:
    """One block of tokens against one key head, with the softmax kept up as it goes.

    Given `partials`, it may have only a part of the block's context, and leaves its state there.
    """
    number, part = tl.program_id(0), 0
    if partials is not None:
        counts = count_parts(blocks, block_count, positions, window, shares)
        number, part = find_part(counts, number)
        if number >= block_count:
            return
    block, kv_head = blocks + 3 * number, tl.program_id(1)
    first_row, tokens, table_start = tl.load(block), tl.load(block + 1), tl.load(block + 2)
    first_query = tl.program_id(2) * tile_queries
    if first_query >= tokens * group:  # a short block, or one that pads a CUDA graph's shape
        return
    index, lane = first_query + tl.arange(0, tile_queries), tl.arange(0, tile_dim)[None, :]
    token, head = index[:, None] // group, kv_head * group + index[:, None] % group
    real = (token < tokens) & (lane < head_dim)
    query = tl.load(q + (first_row + token) * token_stride + head * head_stride + lane, real, 0.0)
    position = tl.load(positions + first_row).to(tl.int32)
    end = position + tokens.to(tl.int32)
    begin = tl.maximum(0, position - window + 1) if window else 0
    if partials is not None:  # in whole tiles, which may leave the last parts empty
        first_share, parts = find_shares(counts, number)
        span = tl.cdiv(end - begin, parts * tile_keys) * tile_keys
        begin += part * span
        end = tl.minimum(end, begin + span)

    peak = tl.full([tile_queries], -1e30, tl.float32)
    mass = tl.zeros([tile_queries], tl.float32)
    if sinks is not None:  # one more score, with no value, which only the first part counts
        peak = tl.load(sinks + kv_head * group + index % group).to(tl.float32)
        mass += 1.0 - tl.minimum(part, 1)
    sums = tl.zeros([tile_queries, tile_dim], tl.float32)
    for start in range(begin, end, tile_keys):
        key_positions = start + tl.arange(0, tile_keys)
        page = tl.load(pages + table_start + key_positions // page_tokens, key_positions < end, 0)
        slot = page * page_tokens + key_positions % page_tokens
        at = (slot[:, None] * kv_heads + kv_head) * head_dim + lane
        written = (key_positions[:, None] < end) & (lane < head_dim)
        key = tl.load(keys + at, written, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distance = position + token - key_positions[None, :]
        visible = (distance >= 0) & (distance < window) if window else distance >= 0
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        value = tl.load(values + at, written, 0.0)
        sums = sums * rescale[:, None] + tl.dot(
            weights.to(value.dtype), value, input_precision="ieee"
        )
        peak, mass = higher, mass * rescale + tl.sum(weights, 1)
    if partials is not None:  # noqa: SIM102 (this one is decided when compiling)
        if parts > 1:
            state = ((first_share + part) * kv_heads + kv_head) * queries + index
            state = partials + state * (head_dim + 2)
            tl.store(state[:, None] + lane, sums, real)
            tl.store(state + head_dim, peak, index < tokens * group)
            tl.store(state + head_dim + 1, mass, index < tokens * group)
            return
    target = out + ((first_row + token) * kv_heads * group + head) * head_dim + lane
    tl.store(target, (sums / mass[:, None]).to(query.dtype), real)


def attend(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    blocks: torch.Tensor,
    positions: torch.Tensor,
    pages: torch.Tensor,
    params: AttentionParams,
    sinks: torch.Tensor | None,
    multiprocessors: int = 0,
) -> torch.Tensor:
    """`q` is [rows, heads, head_dim]; `keys` and `values` are [slots, key heads, head_dim].

    Long contexts are split to keep `multiprocessors` busy, if that is given.
    """
    _, kv_heads, head_dim = keys.shape
    group = params.heads // kv_heads
    tile_dim = max(16, triton.next_power_of_2(head_dim))
    queries = max(_QUERIES, triton.next_power_of_2(group))
    tile_queries = max(16, min(queries, _TILE_CELLS // tile_dim))
    q = q if q.stride(2) == 1 else q.contiguous()
    out = q.new_zeros(q.shape)
    tiles = queries // tile_queries
    shares = count_shares(multiprocessors, len(blocks), kv_heads * tiles, params.window)
    scratch = (shares, kv_heads, queries, head_dim + 2)
    partials = q.new_empty(scratch, dtype=torch.float32) if shares else None
    _attend[len(blocks) + shares, kv_heads, tiles](
        *(q, keys, values, sinks, out, partials, blocks, len(blocks), positions, pages),
        *(q.stride(0), q.stride(1)),
        *(params.scale, params.window, params.softcap, kv_heads, group, head_dim, PAGE),
        shares=shares,
        queries=queries,
        tile_queries=tile_queries,
        tile_keys=max(16, min(128, _TILE_BYTES // (tile_dim * q.element_size()))),
        tile_dim=tile_dim,
        num_stages=2,
    )
    if partials is not None:
        merge(partials, out, blocks, positions, params.window)
    return out
