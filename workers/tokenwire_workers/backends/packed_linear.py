"""Swaps a stock model's linear layers for the CPU kernel."""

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

    def __init__(self, panels: Panels) -> None:
        super().__init__()
        self._panels = panels

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return unpack_rows(self._panels, tokens.numpy())


def pack_model(model: nn.Module, thread_pool: ThreadPool) -> None:
    """Afterwards the model computes in float32, with its large weights still in their own type."""
    packed: dict[tuple[int, torch.Size], Panels] = {}

    def panels(weight: torch.Tensor) -> Panels:
        identity = (weight.data_ptr(), weight.shape)  # tied weights stay one copy
        if identity not in packed:
            packed[identity] = pack(weight)
        return packed[identity]

    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            # Exact types: a subclass has a forward of its own.
            if type(layer) is nn.Linear or type(layer) is Conv1D:
                weight = layer.weight.T if type(layer) is Conv1D else layer.weight
                setattr(
                    parent, name, PackedLinear(panels(weight), len(weight), layer.bias, thread_pool)
                )
            elif type(layer) is nn.Embedding:
                setattr(parent, name, PackedEmbedding(panels(layer.weight)))
    for parameter in model.parameters():
        # Always a copy, so that nothing keeps the checkpoint's file mapped.
        parameter.data = parameter.data.to(torch.float32, copy=True)
