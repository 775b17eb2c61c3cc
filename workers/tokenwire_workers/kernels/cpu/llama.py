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
    count_strand_rows,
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
    cos_sin: Floats  # cosines, then sines
    qkv: Floats
    attended: Floats
    gate: Floats
    up: Floats


@kernel
def _row_items(rows: int) -> int:
    return -(-rows // _ROWS_PER_ITEM)


@kernel
def _current_rows(counters: WorkCounters, thread: int, rows: int) -> range:
    first = current_item(counters, thread) * _ROWS_PER_ITEM
    return range(first, min(rows, first + _ROWS_PER_ITEM))


@kernel
def _embed(
    counters: WorkCounters, thread: int, layout: Layout, model: EmbeddingAndHead, buffers: Buffers
) -> None:
    half, width = len(model.frequencies), model.embedding.shape[1]
    strands = width // count_strand_rows(width)
    while take(counters, thread, _row_items(len(layout.tokens))):
        for row in _current_rows(counters, thread, len(layout.tokens)):
            panel, lane = divmod(layout.tokens[row], PANEL)
            lanes = buffers.normed[row]  # free until the first layer
            at = panel * width * PANEL
            for strand in range(strands):
                for i in range(strand, width, strands):
                    store(lanes, 0, load(model.embedding, at))
                    buffers.hidden[row, i] = lanes[lane]
                    at += PANEL
            buffers.hidden[row, width:] = 0  # a failed request may have left NaN there
            for i in range(half):
                angle = np.float32(layout.positions[row]) * model.frequencies[i]
                buffers.cos_sin[row, i] = math.cos(angle) * model.rotary_scale
                buffers.cos_sin[row, half + i] = math.sin(angle) * model.rotary_scale


@kernel
def _rms_norm_row(x: Floats, weight: Floats, width: int, epsilon: float, out: Floats) -> None:
    squares = splat(0)
    for i in range(0, width, PANEL):
        squares = squares + load(x, i) * load(x, i)
    factor = splat(1 / math.sqrt(total(squares) / width + epsilon))
    for i in range(0, width, PANEL):
        store(out, i, load(x, i) * factor * load(weight, i))


@kernel
def _rms_norm(
    counters: WorkCounters, thread: int, weight: Floats, model: EmbeddingAndHead, buffers: Buffers
) -> None:
    rows, width = len(buffers.hidden), model.embedding.shape[1]
    while take(counters, thread, _row_items(rows)):
        for row in _current_rows(counters, thread, rows):
            _rms_norm_row(buffers.hidden[row], weight, width, model.epsilon, buffers.normed[row])


@kernel
def _rotate_head(head: Floats, norm: Floats, epsilon: float, cos_sin: Floats, half: int) -> None:
    if len(norm):
        squares = np.float32(0)
        for i in range(len(norm)):
            squares += head[i] * head[i]
        factor = np.float32(1 / math.sqrt(squares / len(norm) + epsilon))
        for i in range(len(norm)):
            head[i] = head[i] * factor * norm[i]
    lower, upper, sines = head[:half], head[half:], cos_sin[half:]
    for i in range(half):
        a, b = lower[i], upper[i]
        lower[i] = a * cos_sin[i] - b * sines[i]
        upper[i] = b * cos_sin[i] + a * sines[i]


@kernel
def _rope_and_store_kv(
    counters: WorkCounters,
    thread: int,
    layout: Layout,
    layers: Layers,
    layer: int,
    model: EmbeddingAndHead,
    buffers: Buffers,
) -> None:
    """Add the biases, rotate queries and keys, and cache keys and values."""
    keys, values, rows = layers.keys[layer], layers.values[layer], len(layout.tokens)
    kv_heads, head_dim = keys.shape[1], keys.shape[2]
    while take(counters, thread, _row_items(rows)):
        for row in _current_rows(counters, thread, rows):
            qkv = buffers.qkv[row]
            for i in range(layers.qkv_bias.shape[1]):
                qkv[i] += layers.qkv_bias[layer, i]
            for i in range(layers.out_bias.shape[1]):
                buffers.hidden[row, i] += layers.out_bias[layer, i]
            for head in range(model.heads + kv_heads):
                norm = layers.q_norm[layer] if head < model.heads else layers.k_norm[layer]
                _rotate_head(
                    qkv[head * head_dim :], norm, model.epsilon, buffers.cos_sin[row], head_dim // 2
                )
            key, value = qkv[model.heads * head_dim :], qkv[(model.heads + kv_heads) * head_dim :]
            store_kv(keys, values, layout.slots[row], key, value)


@kernel
def _swiglu(
    counters: WorkCounters, thread: int, gate: Panels, up: Panels, buffers: Buffers
) -> None:
    """silu(x @ gate) * (x @ up), a panel at a time while it is in the cache."""
    x, width = buffers.normed, buffers.gate.shape[1]
    while take(counters, thread, count_items(len(x), len(gate))):
        item = current_item(counters, thread)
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
    counters: WorkCounters,
    thread: int,
    layout: Layout,
    layers: Layers,
    model: EmbeddingAndHead,
    buffers: Buffers,
    scratch: Scratch,
    logits: Floats,
) -> None:
    _embed(counters, thread, layout, model, buffers)
    no_sinks = model.norm[:0]  # a kernel can't allocate
    for layer in range(len(layers.qkv)):
        _rms_norm(counters, thread, layers.attention_norm[layer], model, buffers)
        multiply(counters, thread, buffers.normed, layers.qkv[layer], buffers.qkv, False)
        _rope_and_store_kv(counters, thread, layout, layers, layer, model, buffers)
        params = AttentionParams(
            model.heads, layers.keys.shape[3] ** -0.5, layers.windows[layer], 0.0
        )
        keys, values = layers.keys[layer], layers.values[layer]
        queries, attended = buffers.qkv, buffers.attended
        attend(counters, thread, layout, queries, keys, values, params, no_sinks, scratch, attended)
        multiply(counters, thread, buffers.attended, layers.out[layer], buffers.hidden, True)
        _rms_norm(counters, thread, layers.mlp_norm[layer], model, buffers)
        _swiglu(counters, thread, layers.gate[layer], layers.up[layer], buffers)
        multiply(counters, thread, buffers.gate, layers.down[layer], buffers.hidden, True)
    num_logits, width = len(layout.logit_rows), model.embedding.shape[1]
    while take(counters, thread, _row_items(num_logits)):
        for row in _current_rows(counters, thread, num_logits):
            x = buffers.hidden[layout.logit_rows[row]]
            _rms_norm_row(x, model.norm, width, model.epsilon, buffers.normed[row])
    multiply(counters, thread, buffers.normed[:num_logits], model.head, logits, False)
    wait(counters, thread)
