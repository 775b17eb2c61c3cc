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
    heads: int
    scale: float
    window: int  # 0 for none
    softcap: float  # 0 for none


class Scratch(NamedTuple):
    """Each [threads, queries in a block, width]."""

    queries: Floats
    scores: Floats
    sums: Floats


def allocate_cache(layers: int, pages: int, kv_heads: int, size: int) -> tuple[Floats, Floats]:
    """Keys and values, each laid out as the panels that `tile` reads."""
    shape = (layers, pages, kv_heads)
    return aligned((*shape, size, PAGE)), aligned((*shape, PAGE, padded(size)))


def page_bytes(kv_heads: int, size: int) -> int:
    return kv_heads * PAGE * (size + padded(size)) * 4


def allocate_scratch(threads: int, group: int, size: int, context: int) -> Scratch:
    shape = (threads, BLOCK_TOKENS * group)
    widths = (size, padded(context) + 3 * PAGE, padded(size))
    return Scratch(*(aligned((*shape, width)) for width in widths))


@kernel
def store_kv(keys: Floats, values: Floats, slot: int, key: Floats, value: Floats) -> None:
    """Write one token's keys and values, all heads side by side, to its slot."""
    page, place = divmod(slot, PAGE)
    size = keys.shape[2]
    for head in range(keys.shape[1]):
        for i in range(size):
            keys[page, head, i, place] = key[head * size + i]
            values[page, head, place, i] = value[head * size + i]


@kernel
def _softmax(scores: Floats, at: int, span: int, first: int, last: int, softcap: float) -> float:
    """Turn a row of scores into weights, zero outside first to last. Returns their sum."""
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
    return total(mass)  # type: ignore[no-any-return]


@kernel
def _attend_block(
    layout: Layout,
    block: int,
    head: int,
    q: Floats,
    keys: Floats,
    values: Floats,
    rule: AttentionParams,
    scratch: Scratch,
    thread: int,
    out: Floats,
) -> None:
    """One block of tokens against one key head, for all the query heads that share it."""
    first_row, tokens, table = layout.blocks[block]
    kv_heads, size, wide = keys.shape[1], keys.shape[2], values.shape[3]
    group = rule.heads // kv_heads
    rows = tokens * group
    queries, sums = scratch.queries[thread], scratch.sums[thread]
    scores = scratch.scores[thread].reshape(-1)
    position = layout.positions[first_row]
    window = rule.window or position + tokens
    first_page = max(0, position - window + 1) // PAGE
    pages = (position + tokens - 1) // PAGE + 1 - first_page
    start, span = first_page * PAGE, pages * PAGE
    stride = span + 16  # rows a power of two apart would evict each other from the cache

    for row in range(rows):
        source = q[first_row + row // group, (head * group + row % group) * size :]
        for i in range(size):
            queries[row, i] = source[i] * np.float32(rule.scale)
    for page in range(pages):
        at = (layout.pages[table + first_page + page] * kv_heads + head) * size * PAGE
        for lane in range(0, PAGE, PANEL):
            for row in range(0, rows, ROWS):
                left, right = (queries, row * size, size), (keys, at + lane, PAGE)
                target = (scores, row * stride + page * PAGE + lane, stride)
                tile(min(ROWS, rows - row), size, 1, left, right, target, False)

    for row in range(rows):
        last = position + row // group - start
        first = max(0, last - window + 1)
        # The query has served, so its cell can hold the sum of the row's weights.
        queries[row, 0] = _softmax(scores, row * stride, span, first, last, rule.softcap)

    for page in range(pages):
        at = (layout.pages[table + first_page + page] * kv_heads + head) * PAGE * wide
        # The rest of the last page is an earlier request's, and may hold NaN.
        filled = min(PAGE, position + tokens - start - page * PAGE)
        for lane in range(0, wide, PANEL):
            for row in range(0, rows, ROWS):
                weights = (scores, row * stride + page * PAGE, stride)
                right, sum_at = (values, at + lane, wide), (sums, row * wide + lane, wide)
                tile(min(ROWS, rows - row), filled, 1, weights, right, sum_at, page > 0)
    for row in range(rows):
        result = out[first_row + row // group, (head * group + row % group) * size :]
        share = np.float32(1) / queries[row, 0]
        for i in range(size):
            result[i] = sums[row, i] * share


@kernel
def attend(
    board: WorkCounters,
    thread: int,
    layout: Layout,
    q: Floats,
    keys: Floats,
    values: Floats,
    rule: AttentionParams,
    scratch: Scratch,
    out: Floats,
) -> None:
    """A phase: attention for every row, whose keys and values are in the cache already."""
    blocks = len(layout.blocks)
    while take(board, thread, blocks * keys.shape[1]):
        item = current_item(board, thread)
        head, block = divmod(item, blocks)
        _attend_block(layout, block, head, q, keys, values, rule, scratch, thread, out)


@kernel
def attention(
    board: WorkCounters,
    thread: int,
    layout: Layout,
    qkv: Floats,
    keys: Floats,
    values: Floats,
    rule: AttentionParams,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Cache the new keys and values, then attend. A row of `qkv` is queries, keys, values."""
    key_at = rule.heads * keys.shape[2]
    value_at = key_at + keys.shape[1] * keys.shape[2]
    while take(board, thread, len(layout.blocks)):
        block = current_item(board, thread)
        first_row, tokens, _ = layout.blocks[block]
        for row in range(first_row, first_row + tokens):
            store_kv(keys, values, layout.slots[row], qkv[row, key_at:], qkv[row, value_at:])
    attend(board, thread, layout, qkv, keys, values, rule, scratch, out)
    wait(board, thread)
