"""A whole forward pass of the Llama family in one compiled call.

Rows of activations are padded with zeros to whole panels.
"""

import math
from typing import NamedTuple, cast

import numpy as np

from tokenwire_workers.batch import Indices, Layout
from tokenwire_workers.kernels.cpu.attention import AttentionParams, Scratch, attend
from tokenwire_workers.kernels.cpu.compiler import PANEL, kernel
from tokenwire_workers.kernels.cpu.int8 import BLOCK, quantise_row
from tokenwire_workers.kernels.cpu.kv_pages import Pages, store_kv
from tokenwire_workers.kernels.cpu.linear import (
    Floats,
    Panels,
    current_part,
    multiply,
    multiply_part,
    read_output,
    take_part,
)
from tokenwire_workers.kernels.cpu.thread_pool import WorkCounters, current_item, take, wait
from tokenwire_workers.kernels.cpu.vectors import exp, load, scale_into, splat, store, total

_ROWS_PER_ITEM = 8
# Not `True` and `False`, for each of which Numba would compile the tiles again.
_ADD, _SET = cast(bool, np.True_), cast(bool, np.False_)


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
    keys: Pages
    values: Pages


class EmbeddingAndHead(NamedTuple):
    """What comes before and after the layers."""

    embedding: Panels
    width: int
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
    half, width = len(model.frequencies), model.width
    while take(counters, thread, _row_items(len(layout.tokens))):
        for row in _current_rows(counters, thread, len(layout.tokens)):
            panel, lane = divmod(layout.tokens[row], PANEL)
            read_output(model.embedding[panel], lane, buffers.hidden[row, :width])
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
    rows, width = len(buffers.hidden), model.width
    while take(counters, thread, _row_items(rows)):
        for row in _current_rows(counters, thread, rows):
            _rms_norm_row(buffers.hidden[row], weight, width, model.epsilon, buffers.normed[row])
            if model.head.itemsize == 1:
                quantise_row(buffers.normed[row], model.head.shape[1] * BLOCK)


@kernel
def _quantise(counters: WorkCounters, thread: int, x: Floats, w: Panels) -> None:
    """Bring `x` into the form that `w` multiplies, if that is int8."""
    while w.itemsize == 1 and take(counters, thread, _row_items(len(x))):
        for row in _current_rows(counters, thread, len(x)):
            quantise_row(x[row], w.shape[1] * BLOCK)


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
    kv_heads, head_dim = keys.shape[1], keys.shape[3]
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
    """silu(x @ gate) * (x @ up), a part at a time while it is in the cache."""
    x, width = buffers.normed, buffers.gate.shape[1]
    while take_part(counters, thread, x, gate):
        part = first, last, first_panel, last_panel = current_part(counters, thread, x, gate)
        multiply_part(x, gate, buffers.gate, _SET, part)
        multiply_part(x, up, buffers.up, _SET, part)
        for row in range(first * width, last * width, width):
            for at in range(row + first_panel * PANEL, row + last_panel * PANEL, PANEL):
                gated = load(buffers.gate, at)
                gated = gated / (splat(1) + exp(splat(0) - gated))
                store(buffers.gate, at, gated * load(buffers.up, at))


@kernel
def _keep_rows(counters: WorkCounters, thread: int, rows: Indices, buffers: Buffers) -> Buffers:
    """After the last attention, only the rows that need logits go on. They move to the top."""
    hidden, normed, cos_sin, qkv, attended, gate, up = buffers
    count = len(rows)
    while count < len(hidden) and take(counters, thread, 1):
        for target, source in enumerate(rows):
            scale_into(hidden[target], hidden[source], 1.0)
            scale_into(attended[target], attended[source], 1.0)
    return Buffers(hidden[:count], normed[:count], cos_sin, qkv, attended[:count], gate[:count], up)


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
        multiply(counters, thread, buffers.normed, layers.qkv[layer], buffers.qkv, _SET)
        _rope_and_store_kv(counters, thread, layout, layers, layer, model, buffers)
        params = AttentionParams(
            model.heads, layers.keys.shape[4] ** -0.5, layers.windows[layer], 0.0
        )
        keys, values = layers.keys[layer], layers.values[layer]
        queries, attended = buffers.qkv, buffers.attended
        attend(counters, thread, layout, queries, keys, values, params, no_sinks, scratch, attended)
        if layer == len(layers.qkv) - 1:
            buffers = _keep_rows(counters, thread, layout.logit_rows, buffers)
        _quantise(counters, thread, buffers.attended, layers.out[layer])
        multiply(counters, thread, buffers.attended, layers.out[layer], buffers.hidden, _ADD)
        _rms_norm(counters, thread, layers.mlp_norm[layer], model, buffers)
        _swiglu(counters, thread, layers.gate[layer], layers.up[layer], buffers)
        _quantise(counters, thread, buffers.gate, layers.down[layer])
        multiply(counters, thread, buffers.gate, layers.down[layer], buffers.hidden, _ADD)
    _rms_norm(counters, thread, model.norm, model, buffers)
    multiply(counters, thread, buffers.normed, model.head, logits, _SET)
    wait(counters, thread)
