"""A whole forward pass of the Llama family in one compiled call.

Rows of activations are padded with zeros to whole panels.
"""

import math
from typing import NamedTuple

import numpy as np

from tokenwire_workers.batch import Indices, Layout
from tokenwire_workers.kernels.cpu.attention import AttentionParams, Scratch, attend, store_kv
from tokenwire_workers.kernels.cpu.compiler import PANEL, kernel
from tokenwire_workers.kernels.cpu.linear import (
    Floats,
    Panels,
    count_items,
    count_turns,
    item_bounds,
    multiply,
    multiply_panel,
)
from tokenwire_workers.kernels.cpu.thread_pool import WorkCounters, current_item, take, wait
from tokenwire_workers.kernels.cpu.vectors import exp, load, splat, store, total

_ROWS_PER_ITEM = 8


class Layers(NamedTuple):
    """Each stacked over the layers. A bias or norm that the model lacks has width 0."""

    attention_norm: Floats
    qkv: Panels
    qkv_bias: Floats
    q_norm: Floats
    k_norm: Floats
    windows: Indices
    out: Panels
    out_bias: Floats
    mlp_norm: Floats
    gate: Panels
    up: Panels
    down: Panels
    keys: Floats
    values: Floats


class EmbeddingAndHead(NamedTuple):
    """What comes before and after the layers."""

    embedding: Panels
    frequencies: Floats
    rotary_scale: float
    heads: int
    epsilon: float
    norm: Floats
    head: Panels


class Buffers(NamedTuple):
    """A row for each token of the step."""

    hidden: Floats
    normed: Floats
    turns: Floats  # cosines, then sines
    qkv: Floats
    attended: Floats
    gate: Floats
    up: Floats


@kernel
def _row_items(rows: int) -> int:
    return -(-rows // _ROWS_PER_ITEM)


@kernel
def _rows_in_hand(board: WorkCounters, thread: int, rows: int) -> range:
    first = current_item(board, thread) * _ROWS_PER_ITEM
    return range(first, min(rows, first + _ROWS_PER_ITEM))


@kernel
def _embed(
    board: WorkCounters, thread: int, layout: Layout, ends: EmbeddingAndHead, buffers: Buffers
) -> None:
    half, width = len(ends.frequencies), ends.embedding.shape[1]
    strands = width // count_turns(width)
    while take(board, thread, _row_items(len(layout.tokens))):
        for row in _rows_in_hand(board, thread, len(layout.tokens)):
            panel, lane = divmod(layout.tokens[row], PANEL)
            lanes = buffers.normed[row]  # free until the first layer
            at = panel * width * PANEL
            for strand in range(strands):
                for i in range(strand, width, strands):
                    store(lanes, 0, load(ends.embedding, at))
                    buffers.hidden[row, i] = lanes[lane]
                    at += PANEL
            buffers.hidden[row, width:] = 0  # a failed request may have left NaN there
            for i in range(half):
                angle = np.float32(layout.positions[row]) * ends.frequencies[i]
                buffers.turns[row, i] = math.cos(angle) * ends.rotary_scale
                buffers.turns[row, half + i] = math.sin(angle) * ends.rotary_scale


@kernel
def _normalise_row(x: Floats, weight: Floats, width: int, epsilon: float, out: Floats) -> None:
    squares = splat(0)
    for i in range(0, width, PANEL):
        squares = squares + load(x, i) * load(x, i)
    factor = splat(1 / math.sqrt(total(squares) / width + epsilon))
    for i in range(0, width, PANEL):
        store(out, i, load(x, i) * factor * load(weight, i))


@kernel
def _normalise(
    board: WorkCounters, thread: int, weight: Floats, ends: EmbeddingAndHead, buffers: Buffers
) -> None:
    rows, width = len(buffers.hidden), ends.embedding.shape[1]
    while take(board, thread, _row_items(rows)):
        for row in _rows_in_hand(board, thread, rows):
            _normalise_row(buffers.hidden[row], weight, width, ends.epsilon, buffers.normed[row])


@kernel
def _rotate_head(head: Floats, norm: Floats, epsilon: float, turns: Floats, half: int) -> None:
    if len(norm):
        squares = np.float32(0)
        for i in range(len(norm)):
            squares += head[i] * head[i]
        factor = np.float32(1 / math.sqrt(squares / len(norm) + epsilon))
        for i in range(len(norm)):
            head[i] = head[i] * factor * norm[i]
    lower, upper, sines = head[:half], head[half:], turns[half:]
    for i in range(half):
        a, b = lower[i], upper[i]
        lower[i] = a * turns[i] - b * sines[i]
        upper[i] = b * turns[i] + a * sines[i]


@kernel
def _position(
    board: WorkCounters,
    thread: int,
    layout: Layout,
    w: Layers,
    layer: int,
    ends: EmbeddingAndHead,
    buffers: Buffers,
) -> None:
    """Add the biases, rotate queries and keys, and cache keys and values."""
    keys, values, rows = w.keys[layer], w.values[layer], len(layout.tokens)
    kv_heads, size = keys.shape[1], keys.shape[2]
    while take(board, thread, _row_items(rows)):
        for row in _rows_in_hand(board, thread, rows):
            qkv = buffers.qkv[row]
            for i in range(w.qkv_bias.shape[1]):
                qkv[i] += w.qkv_bias[layer, i]
            for i in range(w.out_bias.shape[1]):
                buffers.hidden[row, i] += w.out_bias[layer, i]
            for head in range(ends.heads + kv_heads):
                norm = w.q_norm[layer] if head < ends.heads else w.k_norm[layer]
                _rotate_head(qkv[head * size :], norm, ends.epsilon, buffers.turns[row], size // 2)
            key, value = qkv[ends.heads * size :], qkv[(ends.heads + kv_heads) * size :]
            store_kv(keys, values, layout.slots[row], key, value)


@kernel
def _gate(board: WorkCounters, thread: int, gate: Panels, up: Panels, buffers: Buffers) -> None:
    """silu(x @ gate) * (x @ up), a panel at a time while it is in the cache."""
    x, width = buffers.normed, buffers.gate.shape[1]
    while take(board, thread, count_items(len(x), len(gate))):
        item = current_item(board, thread)
        first, last, first_panel, last_panel = item_bounds(item, len(x), len(gate))
        for panel in range(first_panel, last_panel):
            multiply_panel(x, first, last, gate, panel, buffers.gate, False)
            multiply_panel(x, first, last, up, panel, buffers.up, False)
            for at in range(first * width + panel * PANEL, last * width, width):
                gated = load(buffers.gate, at)
                gated = gated / (splat(1) + exp(splat(0) - gated))
                store(buffers.gate, at, gated * load(buffers.up, at))


@kernel
def forward(
    board: WorkCounters,
    thread: int,
    layout: Layout,
    w: Layers,
    ends: EmbeddingAndHead,
    buffers: Buffers,
    scratch: Scratch,
    logits: Floats,
) -> None:
    _embed(board, thread, layout, ends, buffers)
    for layer in range(len(w.qkv)):
        _normalise(board, thread, w.attention_norm[layer], ends, buffers)
        multiply(board, thread, buffers.normed, w.qkv[layer], buffers.qkv, False)
        _position(board, thread, layout, w, layer, ends, buffers)
        rule = AttentionParams(ends.heads, w.keys.shape[3] ** -0.5, w.windows[layer], 0.0)
        keys, values = w.keys[layer], w.values[layer]
        attend(board, thread, layout, buffers.qkv, keys, values, rule, scratch, buffers.attended)
        multiply(board, thread, buffers.attended, w.out[layer], buffers.hidden, True)
        _normalise(board, thread, w.mlp_norm[layer], ends, buffers)
        _gate(board, thread, w.gate[layer], w.up[layer], buffers)
        multiply(board, thread, buffers.gate, w.down[layer], buffers.hidden, True)
    wanted, width = len(layout.logit_rows), ends.embedding.shape[1]
    while take(board, thread, _row_items(wanted)):
        for row in _rows_in_hand(board, thread, wanted):
            x = buffers.hidden[layout.logit_rows[row]]
            _normalise_row(x, ends.norm, width, ends.epsilon, buffers.normed[row])
    multiply(board, thread, buffers.normed[:wanted], ends.head, logits, False)
    wait(board, thread)
