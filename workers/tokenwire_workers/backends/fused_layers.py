"""The Llama family's layers on CUDA, in 14 launches at most where the stock ones take over 40."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from tokenwire_workers.backends.attention_plug import IMPLEMENTATION
from tokenwire_workers.kernels.cuda import rotary

Tensor = torch.Tensor

_FAMILY = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")}


def fuse_layers(model: Any, undo: ExitStack) -> bool:
    """Returns whether the model has any such layers."""
    for layer in (layers := list(filter(_fits, model.modules()))):
        layer.forward = FusedLayer(layer)
        undo.callback(delattr, layer, "forward")
    return bool(layers)


def _fits(layer: Any) -> bool:
    if type(layer).__name__ not in _FAMILY:
        return False
    config = layer.self_attn.config
    has_bias = layer.self_attn.o_proj.bias is not None or getattr(config, "mlp_bias", False)
    return config.hidden_act == "silu" and not has_bias


class FusedLayer:
    """Takes the place of a stock layer's `forward`, and shares its weights."""

    def __init__(self, stock: Any) -> None:
        self._stock, attention, mlp = stock, stock.self_attn, stock.mlp
        parts = (attention.q_proj, attention.k_proj, attention.v_proj)
        self._heads = [part.out_features // attention.head_dim for part in parts]
        self._qkv = _merge([part.weight for part in parts])
        self._qkv_bias = None if parts[0].bias is None else _merge([part.bias for part in parts])
        self._norms = self._gate_up = None
        if hasattr(attention, "q_norm"):
            q, k = [attention.q_norm.weight], [attention.k_norm.weight]
            self._norms = torch.stack(q * self._heads[0] + k * self._heads[1])
        if not hasattr(mlp, "experts"):
            self._gate_up = _merge([mlp.gate_proj.weight, mlp.up_proj.weight])

    def __call__(self, states: Tensor, position_embeddings: list[Tensor], **_: Any) -> Tensor:
        """It adds to `states` in place, within the products that come before each sum."""
        stock, hidden = self._stock, states[0]
        attended = self._attend(_normalise(hidden, stock.input_layernorm), *position_embeddings)
        hidden.addmm_(attended, stock.self_attn.o_proj.weight.T)
        normed = _normalise(hidden, stock.post_attention_layernorm)
        if self._gate_up is None:
            return states.add_(stock.mlp(normed[None]))
        gate, up = nn.functional.linear(normed, self._gate_up).chunk(2, 1)
        hidden.addmm_(nn.functional.silu(gate).mul_(up), stock.mlp.down_proj.weight.T)
        return states

    def _attend(self, normed: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        stock = self._stock.self_attn
        qkv = nn.functional.linear(normed, self._qkv, self._qkv_bias)
        qkv = qkv.view(len(normed), -1, stock.head_dim)
        queries_and_keys = qkv[:, : -self._heads[2]]
        rotary.rotate(queries_and_keys, cos[0], sin[0], self._norms, stock.config.rms_norm_eps)
        q, k, v = qkv.transpose(0, 1)[None].split(self._heads, 1)
        out, _ = AttentionInterface()[IMPLEMENTATION](stock, q, k, v, None, scaling=stock.scaling)
        return out.reshape(len(normed), -1)  # type: ignore[no-any-return]


def _normalise(x: Tensor, norm: Any) -> Tensor:
    return nn.functional.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _merge(parts: list[Tensor]) -> Tensor:
    """The parts become views of the whole, so that no weight is held twice."""
    whole = torch.cat(parts)
    for part, view in zip(parts, whole.split([len(part) for part in parts]), strict=True):
        part.data = view
    return whole
