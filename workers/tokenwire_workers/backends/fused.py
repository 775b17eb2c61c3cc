"""The Llama family on the CPU: its weights laid out for one compiled call per step."""

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from tokenwire_workers.backends.attention_plug import attention_windows
from tokenwire_workers.backends.interface import Rules, Unsupported
from tokenwire_workers.batch import PAGE, Chunk, lay_out
from tokenwire_workers.kernels.cpu import attention, kv_pages, llama
from tokenwire_workers.kernels.cpu.compiler import HAS_FLOAT16, PANEL
from tokenwire_workers.kernels.cpu.int8 import BLOCK, count_blocks
from tokenwire_workers.kernels.cpu.linear import Floats, Panels, aligned, empty_panels, pack, padded
from tokenwire_workers.kernels.cpu.vectors import FLOAT16_BITS
from tokenwire_workers.loading.config import rope_switch
from tokenwire_workers.loading.hardware import Hardware, is_quantised

_FAMILY = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
# Cells after each row. Rows a power of two apart would evict each other from the cache, and a
# quantised row needs one for its scale.
_SKEW = 16


class Fused:
    """Runs a whole step in one Numba call, with results that don't depend on the batch."""

    rules = Rules()

    def __init__(self, model: Any, hardware: Hardware, max_tokens: int) -> None:
        _check_family(model, hardware)
        config, body = model.config, model.model
        self._thread_pool = hardware.thread_pool
        self._vocab_size = config.vocab_size
        windows = attention_windows(config)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        head_dim = body.layers[0].self_attn.head_dim
        int8 = hardware.int8
        self.name = "fused+int8" if int8 else "fused"
        self._embedding_and_head = _pack_embedding_and_head(model, int8)
        weights = _pack_layers(body.layers, int8)
        # A full batch or a long context reads as many bytes of the cache as of int8 weights.
        head = (kv_heads, head_dim, FLOAT16_BITS if int8 and HAS_FLOAT16 else np.float32)
        page_bytes = len(windows) * kv_pages.page_bytes(*head)
        self.pages = hardware.count_pages(page_bytes, max_tokens)
        keys, values = kv_pages.allocate_cache(len(windows), self.pages, *head)
        self._layers = llama.Layers(**weights, windows=np.array(windows), keys=keys, values=values)
        self._scratch = attention.allocate_scratch(
            self._thread_pool.size, heads // kv_heads, head_dim, self.pages * PAGE
        )
        self._widths = {
            "hidden": config.hidden_size,
            "normed": config.hidden_size,
            "cos_sin": head_dim,
            "qkv": (heads + 2 * kv_heads) * head_dim,
            "attended": heads * head_dim,
            "gate": config.intermediate_size,
            "up": config.intermediate_size,
        }
        self._buffers: dict[str, Floats] = {}
        logit_rows = max(hardware.max_batch, self.rules.proposal_rows)
        self._logits = aligned((logit_rows, padded(self._vocab_size)))
        self._work = sum(each.size for each in (*weights.values(), self._embedding_and_head.head))
        hardware.leave_cores_to_kernels()

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        layout = lay_out(chunks, attention.BLOCK_TOKENS)
        rows, num_logits = len(layout.tokens), len(layout.logit_rows)
        buffers = self._buffers_for(rows)
        logits = self._logits[:num_logits]
        if num_logits > len(logits):  # scoring a prompt, which is too rare to keep memory for
            logits = aligned((num_logits, logits.shape[1]))
        arguments = (layout, self._layers, self._embedding_and_head, buffers, self._scratch, logits)
        self._thread_pool.run(self._work * rows, llama.forward, *arguments)
        return torch.from_numpy(logits)[:, : self._vocab_size]

    def release(self, key: Hashable) -> None:
        pass

    def _buffers_for(self, rows: int) -> llama.Buffers:
        if len(self._buffers.get("hidden", ())) < rows:
            self._buffers = {
                name: aligned((2 * rows, count_blocks(width) * BLOCK + _SKEW))
                for name, width in self._widths.items()
            }
        return llama.Buffers(**{name: buffer[:rows] for name, buffer in self._buffers.items()})


def _check_family(model: Any, hardware: Hardware) -> None:
    if not hardware.is_cpu or type(model).__name__ not in _FAMILY:
        raise Unsupported("it is for Llama, Mistral, Qwen2 and Qwen3 on a CPU")
    if model.config.hidden_act != "silu" or getattr(model.config, "mlp_bias", False):
        raise Unsupported("its MLP is not the usual one")
    if rope_switch(model.config):
        raise Unsupported("it has LongRoPE")
    if is_quantised(model):
        raise Unsupported("it is quantised")
    if len({parameter.dtype for parameter in model.parameters()}) > 1:
        raise Unsupported("its weights are of several types")


def _pack_embedding_and_head(model: Any, int8: bool) -> llama.EmbeddingAndHead:
    body = model.model
    table, head = body.embed_tokens.weight, model.lm_head.weight
    embedding = pack(table, empty_panels(table, len(table), int8))
    tied = head.data_ptr() == table.data_ptr()
    return llama.EmbeddingAndHead(
        embedding=embedding,
        width=table.shape[1],
        frequencies=body.rotary_emb.inv_freq.float().numpy().copy(),
        rotary_scale=float(body.rotary_emb.attention_scaling),
        heads=model.config.num_attention_heads,
        epsilon=float(model.config.rms_norm_eps),
        norm=_vectors([body], "norm.weight", whole_panels=True)[0],
        head=embedding if tied else pack(head, empty_panels(head, len(head), int8)),
    )


def _pack_layers(layers: Any, int8: bool) -> dict[str, Any]:
    return {
        "attention_norm": _vectors(layers, "input_layernorm.weight", whole_panels=True),
        "qkv": _matrices(layers, int8, *_QKV),
        "qkv_bias": np.hstack([_vectors(layers, f"{name}.bias") for name in _QKV]),
        "q_norm": _vectors(layers, "self_attn.q_norm.weight"),
        "k_norm": _vectors(layers, "self_attn.k_norm.weight"),
        "out": _matrices(layers, int8, "self_attn.o_proj"),
        "out_bias": _vectors(layers, "self_attn.o_proj.bias"),
        "mlp_norm": _vectors(layers, "post_attention_layernorm.weight", whole_panels=True),
        "gate": _matrices(layers, int8, "mlp.gate_proj"),
        "up": _matrices(layers, int8, "mlp.up_proj"),
        "down": _matrices(layers, int8, "mlp.down_proj"),
    }


def _matrices(layers: Any, int8: bool, *names: str) -> Panels:
    """The named projections of each layer, packed as one."""
    weights = [[layer.get_submodule(name).weight for name in names] for layer in layers]
    stacked = empty_panels(weights[0][0], sum(map(len, weights[0])), int8, len(layers))
    for parts, panels in zip(weights, stacked, strict=True):
        pack(torch.cat(parts) if len(parts) > 1 else parts[0], panels)
    return stacked


def _vectors(layers: Any, name: str, whole_panels: bool = False) -> Floats:
    try:
        rows = np.stack([attrgetter(name)(layer).float().numpy() for layer in layers])
    except AttributeError:  # the model has none
        return np.zeros((len(layers), 0), np.float32)
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % PANEL if whole_panels else 0)))
