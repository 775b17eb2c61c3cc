"""Causal attention over the paged cache on the CPU.

Scores and weighted values are both `tile` products, summed in order of position, and a masked
position adds an exact zero. So a row's result doesn't depend on how its prompt was cut up.
"""

import math
from typing import NamedTuple

import numpy as np

from tokenwire_workers.batch import PAGE, Layout
from tokenwire_workers.kernels.cpu.compiler import PANEL, ROWS, kernel
from tokenwire_workers.kernels.cpu.kv_pages import Pages, store_kv
from tokenwire_workers.kernels.cpu.linear import Floats, aligned, padded
from tokenwire_workers.kernels.cpu.operands import CACHE_LINE
from tokenwire_workers.kernels.cpu.thread_pool import WorkCounters, current_item, take, wait
from tokenwire_workers.kernels.cpu.tile import tile
from tokenwire_workers.kernels.cpu.vectors import (
    exp,
    largest,
    load,
    maximum,
    scale_into,
    splat,
    store,
    total,
)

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


def allocate_scratch(threads: int, group: int, head_dim: int, context: int) -> Scratch:
    shape = (threads, BLOCK_TOKENS * group)
    widths = (head_dim, padded(context) + 3 * PAGE, padded(head_dim))
    return Scratch(*(aligned((*shape, width)) for width in widths))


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
def _bytes_between(first: Pages, second: Pages) -> int:
    return int(np.int64(second.ctypes.data) - np.int64(first.ctypes.data))


@kernel
def _attend_block(
    layout: Layout,
    block: int,
    head: int,
    q: Floats,
    keys: Pages,
    values: Pages,
    params: AttentionParams,
    sinks: Floats,
    scratch: Scratch,
    thread: int,
    out: Floats,
) -> None:
    """One block of tokens against one key head, for all the query heads that share it."""
    first_row, tokens, table_start = layout.blocks[block]
    kv_heads, head_dim, padded_dim = keys.shape[1], keys.shape[3], values.shape[2] * PANEL
    group = params.heads // kv_heads
    rows = tokens * group
    queries, sums = scratch.queries[thread], scratch.sums[thread]
    scores = scratch.scores[thread].reshape(-1)
    position = layout.positions[first_row]
    window = params.window or position + tokens
    first_page = max(0, position - window + 1) // PAGE
    pages = (position + tokens - 1) // PAGE + 1 - first_page
    table = layout.pages[table_start + first_page :]
    start, span = first_page * PAGE, pages * PAGE
    stride = span + 16  # rows a power of two apart would evict each other from the cache

    for row in range(rows):
        source = q[first_row + row // group, (head * group + row % group) * head_dim :]
        scale_into(queries[row], source[:head_dim], params.scale)
    for page in range(pages):
        # While a page is read, the next is fetched: after the last of keys, the first of values.
        here = keys[table[page], head]
        following = keys[table[page + 1], head] if page + 1 < pages else values[table[0], head]
        ahead = _bytes_between(here, following)
        for panel in range(len(here)):
            for row in range(0, rows, ROWS):
                left, right = (queries, row * head_dim, head_dim), (here[panel], 0, 0)
                target = (scores, row * stride + page * PAGE + panel * PANEL, stride)
                tile(min(ROWS, rows - row), head_dim, left, right, target, False, ahead, CACHE_LINE)

    for row in range(rows):
        last = position + row // group - start
        first = max(0, last - window + 1)
        sink = sinks[head * group + row % group] if len(sinks) else -math.inf
        # The query has served, so its cell can hold the sum of the row's weights.
        queries[row, 0] = _softmax(scores, row * stride, span, first, last, params.softcap, sink)

    for page in range(pages):
        here = values[table[page], head]
        ahead = _bytes_between(here, values[table[min(page + 1, pages - 1)], head])
        # The rest of the last page is an earlier request's, and may hold NaN.
        filled = min(PAGE, position + tokens - start - page * PAGE)
        for panel in range(len(here)):
            for row in range(0, rows, ROWS):
                left, right = (scores, row * stride + page * PAGE, stride), (here[panel], 0, 0)
                target = (sums, row * padded_dim + panel * PANEL, padded_dim)
                tile(
                    min(ROWS, rows - row), filled, left, right, target, page > 0, ahead, CACHE_LINE
                )
    for row in range(rows):
        result = out[first_row + row // group, (head * group + row % group) * head_dim :]
        scale_into(result, sums[row, :head_dim], np.float32(1) / queries[row, 0])


@kernel
def attend(
    counters: WorkCounters,
    thread: int,
    layout: Layout,
    q: Floats,
    keys: Pages,
    values: Pages,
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
    keys: Pages,
    values: Pages,
    params: AttentionParams,
    sinks: Floats,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Cache the new keys and values, then attend. A row of `qkv` is queries, keys, values."""
    key_at = params.heads * keys.shape[3]
    value_at = key_at + keys.shape[1] * keys.shape[3]
    while take(counters, thread, len(layout.blocks)):
        block = current_item(counters, thread)
        first_row, tokens, _ = layout.blocks[block]
        for row in range(first_row, first_row + tokens):
            store_kv(keys, values, layout.slots[row], qkv[row, key_at:], qkv[row, value_at:])
    attend(counters, thread, layout, qkv, keys, values, params, sinks, scratch, out)
    wait(counters, thread)
