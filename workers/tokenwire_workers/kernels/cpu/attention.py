"""Causal attention over the paged cache on the CPU.

Scores and weighted values are both `tile` products, summed in order of position, and a masked
position adds an exact zero. So a row's result doesn't depend on how its prompt was cut up.
"""

import math
from typing import NamedTuple

import numpy as np

from tokenwire_workers.batch import PAGE, Layout
from tokenwire_workers.kernels.cpu.compiler import PANEL, ROWS, kernel
from tokenwire_workers.kernels.cpu.linear import Floats, aligned, padded
from tokenwire_workers.kernels.cpu.thread_pool import WorkCounters, current_item, take, wait
from tokenwire_workers.kernels.cpu.tile import tile
from tokenwire_workers.kernels.cpu.vectors import exp, largest, load, maximum, splat, store, total

BLOCK_TOKENS = ROWS  # queries that share one pass over the keys


class AttentionParams(NamedTuple):
    """What sets one layer's attention apart, besides the shape of its cache."""

    heads: int
    scale: float
    window: int  # 0 for none
    softcap: float  # 0 for none


class Scratch(NamedTuple):
    """Each [threads, queries in a block, width]."""

    queries: Floats
    scores: Floats
    sums: Floats


def allocate_cache(layers: int, pages: int, kv_heads: int, head_dim: int) -> tuple[Floats, Floats]:
    """Keys and values, each laid out as the panels that `tile` reads."""
    shape = (layers, pages, kv_heads)
    return aligned((*shape, head_dim, PAGE)), aligned((*shape, PAGE, padded(head_dim)))


def page_bytes(kv_heads: int, head_dim: int) -> int:
    return kv_heads * PAGE * (head_dim + padded(head_dim)) * 4


def allocate_scratch(threads: int, group: int, head_dim: int, context: int) -> Scratch:
    shape = (threads, BLOCK_TOKENS * group)
    widths = (head_dim, padded(context) + 3 * PAGE, padded(head_dim))
    return Scratch(*(aligned((*shape, width)) for width in widths))


@kernel
def store_kv(keys: Floats, values: Floats, slot: int, key: Floats, value: Floats) -> None:
    """Write one token's keys and values, all heads side by side, to its slot."""
    page, offset = divmod(slot, PAGE)
    head_dim = keys.shape[2]
    for head in range(keys.shape[1]):
        for i in range(head_dim):
            keys[page, head, i, offset] = key[head * head_dim + i]
            values[page, head, offset, i] = value[head * head_dim + i]


@kernel
def _softmax(
    scores: Floats, at: int, span: int, first: int, last: int, softcap: float, sink: float
) -> float:
    """Turn a row of scores into weights, zero outside first to last. Returns their sum.

    A sink is one more score, which takes its share of the sum and has no value.
    """
    row = scores[at : at + span]
    if softcap:
        for i in range(first, last + 1):
            row[i] = softcap * math.tanh(row[i] / softcap)
    for i in range(first):
        row[i] = -math.inf
    for i in range(last + 1, span):
        row[i] = -math.inf
    highest = splat(-math.inf)
    for i in range(0, span, PANEL):
        highest = maximum(highest, load(row, i))
    peak, mass = splat(largest(highest)), splat(0)
    for i in range(0, span, PANEL):
        weights = exp(load(row, i) - peak)
        store(row, i, weights)
        mass = mass + weights
    return total(mass) + math.exp(sink - largest(highest))  # type: ignore[no-any-return]


@kernel
def _attend_block(
    layout: Layout,
    block: int,
    head: int,
    q: Floats,
    keys: Floats,
    values: Floats,
    params: AttentionParams,
    sinks: Floats,
    scratch: Scratch,
    thread: int,
    out: Floats,
) -> None:
    """One block of tokens against one key head, for all the query heads that share it."""
    first_row, tokens, table_start = layout.blocks[block]
    kv_heads, head_dim, padded_dim = keys.shape[1], keys.shape[2], values.shape[3]
    group = params.heads // kv_heads
    rows = tokens * group
    queries, sums = scratch.queries[thread], scratch.sums[thread]
    scores = scratch.scores[thread].reshape(-1)
    position = layout.positions[first_row]
    window = params.window or position + tokens
    first_page = max(0, position - window + 1) // PAGE
    pages = (position + tokens - 1) // PAGE + 1 - first_page
    start, span = first_page * PAGE, pages * PAGE
    stride = span + 16  # rows a power of two apart would evict each other from the cache

    for row in range(rows):
        source = q[first_row + row // group, (head * group + row % group) * head_dim :]
        for i in range(head_dim):
            queries[row, i] = source[i] * np.float32(params.scale)
    for page in range(pages):
        at = (layout.pages[table_start + first_page + page] * kv_heads + head) * head_dim * PAGE
        for lane in range(0, PAGE, PANEL):
            for row in range(0, rows, ROWS):
                left, right = (queries, row * head_dim, head_dim), (keys, at + lane, PAGE)
                target = (scores, row * stride + page * PAGE + lane, stride)
                tile(min(ROWS, rows - row), head_dim, 1, left, right, target, False)

    for row in range(rows):
        last = position + row // group - start
        first = max(0, last - window + 1)
        sink = sinks[head * group + row % group] if len(sinks) else -math.inf
        # The query has served, so its cell can hold the sum of the row's weights.
        queries[row, 0] = _softmax(scores, row * stride, span, first, last, params.softcap, sink)

    for page in range(pages):
        at = (layout.pages[table_start + first_page + page] * kv_heads + head) * PAGE * padded_dim
        # The rest of the last page is an earlier request's, and may hold NaN.
        filled = min(PAGE, position + tokens - start - page * PAGE)
        for lane in range(0, padded_dim, PANEL):
            for row in range(0, rows, ROWS):
                weights = (scores, row * stride + page * PAGE, stride)
                right, sum_at = (
                    (values, at + lane, padded_dim),
                    (sums, row * padded_dim + lane, padded_dim),
                )
                tile(min(ROWS, rows - row), filled, 1, weights, right, sum_at, page > 0)
    for row in range(rows):
        result = out[first_row + row // group, (head * group + row % group) * head_dim :]
        share = np.float32(1) / queries[row, 0]
        for i in range(head_dim):
            result[i] = sums[row, i] * share


@kernel
def attend(
    counters: WorkCounters,
    thread: int,
    layout: Layout,
    q: Floats,
    keys: Floats,
    values: Floats,
    params: AttentionParams,
    sinks: Floats,  # one for each head, or empty
    scratch: Scratch,
    out: Floats,
) -> None:
    """A phase: attention for every row, whose keys and values are in the cache already."""
    blocks = len(layout.blocks)
    while take(counters, thread, blocks * keys.shape[1]):
        item = current_item(counters, thread)
        head, block = divmod(item, blocks)
        _attend_block(layout, block, head, q, keys, values, params, sinks, scratch, thread, out)


@kernel
def attention(
    counters: WorkCounters,
    thread: int,
    layout: Layout,
    qkv: Floats,
    keys: Floats,
    values: Floats,
    params: AttentionParams,
    sinks: Floats,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Cache the new keys and values, then attend. A row of `qkv` is queries, keys, values."""
    key_at = params.heads * keys.shape[2]
    value_at = key_at + keys.shape[1] * keys.shape[2]
    while take(counters, thread, len(layout.blocks)):
        block = current_item(counters, thread)
        first_row, tokens, _ = layout.blocks[block]
        for row in range(first_row, first_row + tokens):
            store_kv(keys, values, layout.slots[row], qkv[row, key_at:], qkv[row, value_at:])
    attend(counters, thread, layout, qkv, keys, values, params, sinks, scratch, out)
    wait(counters, thread)
