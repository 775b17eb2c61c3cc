"""A stock causal class over packed tokens, with full or block-causal attention plugged in."""

from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tokenwire_workers.backends.attention_plug import attention_windows
from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.backends.packed_linear import pack_model
from tokenwire_workers.batch import PAGE
from tokenwire_workers.diffusion.block import Canvas
from tokenwire_workers.loading.config import rope_switch
from tokenwire_workers.loading.hardware import Hardware

Tensor = torch.Tensor

_IMPLEMENTATION = "tokenwire_diffusion"


@dataclass
class _Past:
    """The keys and values of a sequence's first tokens, layer by layer."""

    length: int = 0
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def pages(self) -> int:
        return -(-self.length // PAGE)


@dataclass
class _Span:
    """One sequence's share of a pass."""

    rows: slice
    mask: Tensor | None
    past: _Past
    kept: _Past  # takes the place of `past` once the whole pass has succeeded

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        q, k, v = (states[:, :, self.rows] for states in (q, k, v))
        if self.past.length:
            old_k, old_v = self.past.layers[layer]
            k, v = torch.cat((old_k, k), 2), torch.cat((old_v, v), 2)
        if self.kept is not self.past:
            length = self.kept.length
            self.kept.layers.append((k[:, :, :length].clone(), v[:, :, :length].clone()))
        return scaled_dot_product_attention(q, k, v, self.mask, scale=scale, enable_gqa=True)


_spans: ContextVar[list[_Span]] = ContextVar("spans")  # not every model hands keywords on


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **others: Any
) -> tuple[Tensor, None]:
    if others.get("softcap") or others.get("s_aux") is not None:
        raise Unsupported("its attention has a soft cap or sinks")
    scale = others.get("scaling")
    outs = [span.attend(module.layer_idx, query, key, value, scale) for span in _spans.get()]
    return torch.cat(outs, 2).transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


class PackedNetwork:
    """Runs all canvases as one row of tokens, and caches the keys and values that settle."""

    def __init__(self, model: Any, hardware: Hardware, block: int | None, max_cached: int) -> None:
        """With a `block` size, a token sees its own block and those before. Else it sees all."""
        if not model.is_backend_compatible():
            raise Unsupported("its attention can't be replaced")
        if any(attention_windows(model.config)):
            raise Unsupported("it has sliding windows")
        if rope_switch(model.config):
            raise Unsupported("it has LongRoPE")
        if hardware.is_cpu:
            pack_model(model, hardware.thread_pool)
            hardware.leave_cores_to_kernels(model)
        else:
            hardware.place(model)
        model.set_attn_implementation(_IMPLEMENTATION)
        self._model = model
        self._device = hardware.device
        self._block = block
        self._pasts: dict[Hashable, _Past] = {}
        self._used, self._pages = 0, 1
        # One token through the model shows that it runs, and what a token costs in the cache.
        self.forward([Canvas(self, [0, 0], [1], settled=1)])
        token_bytes = sum(k.nbytes + v.nbytes for k, v in self._pasts[self].layers)
        self.release(self)
        self._pages = hardware.count_pages(token_bytes * PAGE, max_cached) if max_cached else 0

    @property
    def page_use(self) -> tuple[int, int]:
        """Pages of the KV cache in use, and in all."""
        return self._used, self._pages

    def cached(self, key: Hashable) -> int:
        """How many of a sequence's tokens need no computing."""
        return self._pasts[key].length if key in self._pasts else 0

    @torch.inference_mode()
    def forward(self, canvases: list[Canvas]) -> Tensor:
        """The logits asked for, in float32, canvas after canvas."""
        tokens: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        spans, used = [], self._used
        for canvas in canvases:
            past, kept = self._pasts.get(canvas.key, _Past()), _Past(canvas.settled)
            # When the cache is full, a sequence computes its newer blocks again in each pass.
            if kept.length <= past.length or used + kept.pages - past.pages > self._pages:
                kept = past
            used += kept.pages - past.pages
            first, start, end = len(tokens), past.length, len(canvas.tokens)
            tokens += canvas.tokens[start:]
            positions += range(start, end)
            logit_rows += [first + position - start for position in canvas.logit_positions]
            spans.append(_Span(slice(first, len(tokens)), self._mask(start, end), past, kept))
        reset = _spans.set(spans)
        try:
            logits: Tensor = self._model(
                input_ids=torch.tensor([tokens], device=self._device),
                position_ids=torch.tensor([positions], device=self._device),
                logits_to_keep=torch.tensor(logit_rows, device=self._device),
                use_cache=False,
            ).logits
        finally:
            _spans.reset(reset)
        self._used = used
        self._pasts |= {canvas.key: span.kept for canvas, span in zip(canvases, spans, strict=True)}
        return logits[0].float()

    def release(self, key: Hashable) -> None:
        self._used -= self._pasts.pop(key, _Past()).pages

    def _mask(self, start: int, end: int) -> Tensor | None:
        if self._block is None or start // self._block == (end - 1) // self._block:
            return None
        blocks = torch.arange(end, device=self._device) // self._block
        return blocks[start:, None] >= blocks
