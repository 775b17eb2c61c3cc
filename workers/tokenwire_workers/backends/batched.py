"""The stock transformers model over packed tokens, with our attention plugged in."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tokenwire.errors import SetupError
from tokenwire_workers.backends.attention_plug import (
    IMPLEMENTATION,
    Pass,
    ShapeProbe,
    attention_windows,
    current_pass,
)
from tokenwire_workers.backends.images import showing_images
from tokenwire_workers.backends.interface import Rules, Unsupported
from tokenwire_workers.backends.kv_cache import Batch, Cache, CpuCache, Shape, TensorCache
from tokenwire_workers.backends.long_rope import install_long_rope
from tokenwire_workers.backends.packed_linear import pack_model
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.kernels.cpu import kv_pages
from tokenwire_workers.loading.config import rope_switch
from tokenwire_workers.loading.hardware import Hardware, is_quantised

_PROBE_TOKENS = 12
_PROBE_PAGES = 2
_EXPERT_PROPOSAL_ROWS = 4  # each further row reads other experts, so rows are not cheap

log = logging.getLogger(__name__)


class Batched:
    """Runs all sequences in one pass of any stock model whose attention can be replaced."""

    name = "batched"
    can_be_captured = False
    cache: Cache

    def __init__(
        self,
        model: Any,
        hardware: Hardware,
        max_tokens: int,
        tune: Callable[["Batched"], None] = lambda backend: None,
    ) -> None:
        """`tune` is called once the CUDA kernels have passed, and before the cache is sized."""
        if not model.is_backend_compatible():
            raise Unsupported("its attention can't be replaced")
        config = model.config.get_text_config()
        self._windows = attention_windows(config)
        self.rules = Rules(rope_switch=rope_switch(config))
        if any(name.endswith("experts") for name, _ in model.named_modules()):
            self.rules = replace(self.rules, proposal_rows=_EXPERT_PROPOSAL_ROWS)
        self.model, self._tune = model, tune
        # Packed tokens have no padding, and looking for some (GPT-2 does) waits for the GPU.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        if hardware.is_cpu and not is_quantised(model):
            pack_model(model, hardware.thread_pool)
            hardware.leave_cores_to_kernels(model)
            self.dtype = hardware.dtype
        else:
            self.dtype = hardware.place(model)
        self._probe = [(7 * i + 3) % config.vocab_size for i in range(_PROBE_TOKENS)]
        try:
            _set_attention(model, "eager")
            self._expected = self._stock_logits(self._probe, hardware.device)
            _set_attention(model, IMPLEMENTATION)
            self._long_rope = install_long_rope(model)
            shapes = self._find_shapes(hardware.device)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise Unsupported(f"it doesn't run on packed tokens ({error})") from error
        self.cache = self._make_cache(shapes, hardware, max_tokens)
        self.check()

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        batch = self.cache.begin(chunks)
        if not any(chunk.shown for chunk in chunks):
            return self.run(batch)
        with showing_images(self.model, chunks):
            return self.run(batch, chunks)

    @torch.inference_mode()
    def run(self, batch: Batch, chunks: Sequence[Chunk] = ()) -> torch.Tensor:
        if self._long_rope:
            self._long_rope.lengths = batch.lengths
        before = current_pass.set(Pass(self.cache, self._windows, self._cache_layers, chunks))
        try:
            logits: torch.Tensor = self.model(
                input_ids=batch.tokens[None],
                position_ids=batch.rotary[None],
                use_cache=False,
                logits_to_keep=batch.logit_rows,
            ).logits[0]
        finally:
            current_pass.reset(before)  # or the cache would outlive a back end that is given up
        # A few models take no notice of `logits_to_keep`.
        return (
            logits if len(logits) == len(batch.logit_rows) else logits[batch.logit_rows]
        ).float()

    def release(self, key: Hashable) -> None:
        pass

    @torch.inference_mode()
    def _stock_logits(self, tokens: list[int], device: torch.device) -> torch.Tensor:
        ids = torch.tensor([tokens], device=device)
        logits: torch.Tensor = self.model(input_ids=ids, use_cache=False).logits[0]
        return logits.float()

    def _find_shapes(self, device: torch.device) -> list[Shape]:
        self.cache = probe = ShapeProbe(device)
        self._cache_layers = list(range(len(self._windows)))
        self.forward([Chunk(0, [0], 0, [0], 1)])
        if len(probe.cache_layers) != len(self._windows):
            raise Unsupported("its layers don't all attend")
        self._cache_layers, self.attention_kinds = probe.cache_layers, probe.kinds
        return probe.shapes

    def _make_cache(self, shapes: list[Shape], hardware: Hardware, max_tokens: int) -> Cache:
        if hardware.is_cpu:
            page_bytes = sum(kv_pages.page_bytes(s.kv_heads, s.head_dim) for s in shapes)
            self.pages = hardware.count_pages(page_bytes, max_tokens)
            return CpuCache(shapes, self.pages, hardware.thread_pool)
        kind = self._choose_cache(shapes, hardware)
        cells = sum(2 * PAGE * shape.kv_heads * shape.head_dim for shape in shapes)
        self.pages = hardware.count_pages(cells * self.dtype.itemsize, max_tokens)
        return kind(shapes, self.pages, hardware.device, self.dtype)

    def _choose_cache(self, shapes: list[Shape], hardware: Hardware) -> Callable[..., TensorCache]:
        """The Triton kernel, if it builds here and is right for this model; else plain torch."""
        if hardware.device.type != "cuda":
            return TensorCache
        try:
            from tokenwire_workers.backends.triton_kv_cache import TritonCache

            self.cache = TritonCache(shapes, _PROBE_PAGES, hardware.device, self.dtype)
            self.check()
        except Exception as error:  # an import's, the C compiler's, Triton's or the check's
            if hardware.split_context:
                raise SetupError(
                    "TOKENWIRE_SPLIT_CONTEXT can't be used: the CUDA attention kernel failed "
                    f"with {repr(error)[:300]}"
                ) from None
            log.warning(
                "attention will be slow: its CUDA kernel, which needs Triton, a C compiler and "
                "Python.h (python3-dev), failed with %s",
                repr(error)[:300],
            )
            return TensorCache
        self.can_be_captured = True
        self._tune(self)
        return partial(TritonCache, split_context=bool(hardware.split_context))

    def check(self) -> None:
        """A model that mixes tokens outside attention would be silently wrong in a batch."""
        tokens, length, half = self._probe, _PROBE_TOKENS, _PROBE_TOKENS // 2
        self.forward([Chunk(0, tokens[:half], 0, [0], 1, length)])
        other = Chunk(1, tokens[::-1], 0, [1], 0)
        found = self.forward([other, Chunk(0, tokens[half:], half, [0], length - half)])
        error = (found - self._expected[half:]).norm() / self._expected[half:].norm()
        if not error < (1e-3 if self.dtype == torch.float32 else 0.15):
            raise Unsupported(f"its logits in a batch are off by {error:.1%}")


def _set_attention(model: Any, name: str) -> None:
    """Not that of a vision model's towers, which run apart or are gone."""
    config, text_config = model.config, model.config.get_text_config()
    text = [key for key in config.sub_configs if getattr(config, key) is text_config]
    model.set_attn_implementation(dict.fromkeys(["", *text], name) if text else name)
