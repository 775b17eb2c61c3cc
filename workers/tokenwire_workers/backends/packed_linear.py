"""Swaps a stock model's linear layers, embeddings and experts for the CPU kernel."""

from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tokenwire_workers.kernels.cpu.compiler import PANEL
from tokenwire_workers.kernels.cpu.linear import Panels, linear, pack, unpack_rows
from tokenwire_workers.kernels.cpu.thread_pool import ThreadPool


class PackedLinear(nn.Module):
    """A linear layer that multiplies by packed weights with the CPU kernel."""

    def __init__(
        self, panels: Panels, outputs: int, bias: torch.Tensor | None, thread_pool: ThreadPool
    ) -> None:
        super().__init__()
        self._panels = panels
        self._outputs = outputs
        self._bias = None if bias is None else bias.detach().float().clone()
        self._thread_pool = thread_pool

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = np.ascontiguousarray(x.numpy()).reshape(-1, x.shape[-1])
        out = torch.empty(*x.shape[:-1], len(self._panels) * PANEL)
        flat = out.numpy().reshape(len(rows), out.shape[-1])
        work = self._panels.size * (len(rows) + 2)  # reading a weight costs as much as using it
        self._thread_pool.run(work, linear, rows, self._panels, flat, False)
        if out.shape[-1] != self._outputs:
            out = out[..., : self._outputs].contiguous()
        return out if self._bias is None else out.add_(self._bias)


class PackedEmbedding(nn.Module):
    """An embedding that looks rows up in packed weights, which a tied head can share."""

    def __init__(self, panels: Panels, scale: float | None) -> None:
        super().__init__()
        self._panels = panels
        self._scale = scale

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        rows = unpack_rows(self._panels, tokens.numpy())
        return rows if self._scale is None else rows * self._scale

    @property
    def weight(self) -> "PackedEmbedding":
        """Gemma 4 reads one row of it by itself."""
        return self

    def __getitem__(self, at: tuple[int, slice]) -> torch.Tensor:
        row, columns = at
        return unpack_rows(self._panels, np.array([row]))[0, columns]


class PackedExperts(nn.Module):
    """A layer's experts, each as two packed linear layers with the stock activation between."""

    def __init__(self, stock: Any, thread_pool: ThreadPool) -> None:
        super().__init__()
        self._up = self._take(stock, "gate_up_proj" if stock.has_gate else "up_proj", thread_pool)
        self._down = self._take(stock, "down_proj", thread_pool)
        # Private, but it is what every implementation of experts in transformers calls.
        self._activate = stock._apply_gate if stock.has_gate else stock.act_fn

    @staticmethod
    def _take(stock: Any, name: str, thread_pool: ThreadPool) -> list[PackedLinear]:
        weights = getattr(stock, name).mT if stock.is_transposed else getattr(stock, name)
        biases = getattr(stock, f"{name}_bias") if stock.has_bias else [None] * len(weights)
        delattr(stock, name)
        return [
            PackedLinear(pack(weight), len(weight), bias, thread_pool)
            for weight, bias in zip(weights, biases, strict=True)
        ]

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        out = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            rows, ranks = torch.where(top_k_index == expert)
            result = self._down[expert](self._activate(self._up[expert](hidden_states[rows])))
            out.index_add_(0, rows, result * top_k_weights[rows, ranks, None])
        return out


def pack_experts(model: nn.Module, thread_pool: ThreadPool) -> None:
    """Experts are most of a model that has them, and would double in size as float32."""
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            # transformers sets this on all experts that have its standard form.
            if getattr(layer, "has_post_expert_norm", None) is False:
                setattr(parent, name, PackedExperts(layer, thread_pool))


def pack_model(model: nn.Module, thread_pool: ThreadPool) -> None:
    """Afterwards the model computes in float32, with its large weights still in their own type."""
    packed: dict[tuple[int, torch.Size], Panels] = {}

    def panels(weight: torch.Tensor) -> Panels:
        identity = (weight.data_ptr(), weight.shape)  # tied weights stay one copy
        if identity not in packed:
            packed[identity] = pack(weight)
        return packed[identity]

    pack_experts(model, thread_pool)
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            scale = getattr(layer, "scalar_embed_scale", None)
            # Exact types: a subclass has a forward of its own.
            if type(layer) is nn.Linear or type(layer) is Conv1D:
                weight = layer.weight.T if type(layer) is Conv1D else layer.weight
                swapped = PackedLinear(panels(weight), len(weight), layer.bias, thread_pool)
                setattr(parent, name, swapped)
            elif type(layer) is nn.Embedding or (scale and isinstance(layer, nn.Embedding)):
                setattr(parent, name, PackedEmbedding(panels(layer.weight), scale))
    for parameter in model.parameters():
        # Always a copy, so that nothing keeps the checkpoint's file mapped.
        parameter.data = parameter.data.to(torch.float32, copy=True)
