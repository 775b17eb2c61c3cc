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
from tokenwire_workers.backends.kv_cache import Batch, Cache, CpuCache, TensorCache
from tokenwire_workers.backends.long_rope import install_long_rope
from tokenwire_workers.backends.packed_linear import pack_model
from tokenwire_workers.backends.recurrent import STATES_BY_LAYER, Recurrence
from tokenwire_workers.backends.reference import PROBE_PAGES, PROBE_WINDOW, Reference
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.kernels.cpu import kv_pages
from tokenwire_workers.loading.config import rope_switch
from tokenwire_workers.loading.hardware import Hardware, is_quantised

_USUAL_PAGES = 64  # the two pools share the cache as a sequence of this length would
_CHUNK_PAGES = 64  # beyond one window: room for a chunk, or an image that can't be cut
_WINDOWS_PER_SLOT = 4  # at most: one in use, and the checkpoints of earlier prompts
_EXPERT_PROPOSAL_ROWS = 4  # each further row reads other experts, so rows are not cheap
_KERNELS = "the CUDA kernels, which need Triton, a C compiler and Python.h (python3-dev),"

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
        config = model.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or ()
        states = sum(STATES_BY_LAYER.get(kind, 0) for kind in kinds)
        # Most hybrid models don't claim it, though it can be. The check below has the last word.
        if not (states or model.is_backend_compatible()):
            raise Unsupported("its attention can't be replaced")
        self._windows = attention_windows(config, STATES_BY_LAYER)
        if not self._windows:
            raise Unsupported("none of its layers attends")
        self._recurrence = Recurrence(model, hardware) if states else None
        self.rules = Rules(rope_switch=rope_switch(config))
        self.has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
        if states or self.has_experts:
            self.rules = replace(self.rules, proposal_rows=0 if states else _EXPERT_PROPOSAL_ROWS)
        self._max_window: int | None = None
        self.model, self._tune = model, tune
        # Packed tokens have no padding, and looking for some (GPT-2 does) waits for the GPU.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        if hardware.is_cpu and not is_quantised(model):
            pack_model(model, hardware.thread_pool)
            hardware.leave_cores_to_kernels(model)
            self.dtype = hardware.dtype
        else:
            self.dtype = hardware.place(model)
        try:
            _set_attention(model, "eager")
            self._reference = Reference(model, hardware, self.dtype, max(self._windows))
            _set_attention(model, IMPLEMENTATION)
            self._long_rope = install_long_rope(model)
            self._find_shapes(hardware.device, states)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise Unsupported(f"it doesn't run on packed tokens ({error})") from error
        make_cache = self._choose_cache(hardware)
        self._allocate(make_cache, *self._count_pages(hardware, max_tokens))

    def complete(self, chunks: list[Chunk]) -> list[Chunk]:
        """A chunk that no scheduler made has the same pages in both pools."""
        if not self.rules.recent_pages or chunks[0].recent:
            return chunks
        return [replace(chunk, recent=dict(enumerate(chunk.pages))) for chunk in chunks]

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        batch = self.cache.begin(chunks := self.complete(chunks))
        if not any(chunk.shown for chunk in chunks):
            return self.run(batch)
        with showing_images(self.model, chunks):
            return self.run(batch, chunks)

    @torch.inference_mode()
    def run(self, batch: Batch, chunks: Sequence[Chunk] = ()) -> torch.Tensor:
        if self._long_rope:
            self._long_rope.lengths = batch.lengths
        if self._recurrence:
            self._recurrence.begin(batch)
        layers = (self.cache, self._windows, self._cache_layers)
        before = current_pass.set(Pass(*layers, chunks, self._max_window, self._recurrence))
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

    def check(self) -> None:
        """Raises `Unsupported` unless its logits are the stock model's."""
        self._max_window = PROBE_WINDOW if max(self._windows) else None
        try:
            self._reference.compare(self.forward, self.has_experts)
        finally:
            self._max_window = None

    def _find_shapes(self, device: torch.device, states: int) -> None:
        self.cache = probe = ShapeProbe(device)
        self._cache_layers = list(range(len(self._windows)))
        self.forward([Chunk(0, [0], 0, [0], 1, recent={0: 0})])
        if len(probe.cache_layers) != len(self._windows):
            raise Unsupported("its layers don't all attend")
        if self._recurrence and len(self._recurrence.states) != states:
            raise Unsupported("its recurrent layers are neither gated delta nets nor Mamba 2")
        self._cache_layers, self.attention_kinds = probe.cache_layers, probe.kinds
        windowed = {layer: max(sizes) for layer, sizes in probe.windows.items() if all(sizes)}
        # The second pool holds one kind of page, and the first needs a layer.
        self._windowed = {} if states or len(windowed) == len(probe.shapes) else windowed
        self.rules = replace(self.rules, window=max(self._windowed.values(), default=0))
        self._shapes = probe.shapes

    def _count_pages(self, hardware: Hardware, max_tokens: int) -> tuple[int, int]:
        """The sizes of the two pools. Windows get none of their own if that would save nothing."""
        sizes = [
            kv_pages.page_bytes(s.kv_heads, s.head_dim)
            if hardware.is_cpu
            else 2 * PAGE * s.kv_heads * s.head_dim * self.dtype.itemsize
            for s in self._shapes
        ]
        held = self.rules.reach + 1  # by a long sequence
        usual = min(max(_USUAL_PAGES, 2 * held), max_tokens // hardware.max_batch // PAGE)
        budget, recent_bytes = hardware.cache_budget(), sum(sizes[i] for i in self._windowed)
        page_bytes, least = sum(sizes) - recent_bytes, held + _CHUNK_PAGES
        if self._recurrence:
            recent_bytes, least = self._recurrence.page_bytes, held + 1
        elif not recent_bytes or usual <= held or budget <= (least + 1) * sum(sizes):
            return hardware.count_pages(sum(sizes), max_tokens), 0
        share = budget * held // (held * recent_bytes + usual * page_bytes)
        recent = max(least, min(share - 1, _WINDOWS_PER_SLOT * hardware.max_batch * held))
        return hardware.count_pages(page_bytes, max_tokens, (1 + recent) * recent_bytes), recent

    def _allocate(self, make_cache: Callable[..., Cache], pages: int, recent: int) -> None:
        if self._recurrence:
            self._recurrence.allocate(recent)
        window = self.rules.window if recent else 0
        self.rules, self.pages = replace(self.rules, recent_pages=recent, window=window), pages
        shapes = [
            shape._replace(recent_pages=1 + recent) if window and layer in self._windowed else shape
            for layer, shape in enumerate(self._shapes)
        ]
        self.cache = make_cache(shapes, pages)

    def _try_cache(self, make_cache: Callable[..., Cache]) -> Callable[..., Cache]:
        recent = PROBE_PAGES if self._recurrence or self._windowed else 0
        self._allocate(make_cache, PROBE_PAGES, recent)
        self.check()
        return make_cache

    def _choose_cache(self, hardware: Hardware) -> Callable[..., Cache]:
        """On CUDA the Triton kernel, if it builds and is right for this model; else plain torch."""
        if hardware.is_cpu:
            return self._try_cache(partial(CpuCache, thread_pool=hardware.thread_pool))
        tensors: dict[str, Any] = {"device": hardware.device, "dtype": self.dtype}
        if hardware.device.type != "cuda":
            if self._recurrence:
                raise Unsupported("its recurrent layers have kernels only for a CPU and CUDA")
            return self._try_cache(partial(TensorCache, **tensors))
        try:
            from tokenwire_workers.backends.triton_kv_cache import TritonCache

            make_cache = self._try_cache(partial(TritonCache, **tensors))
        except Exception as error:  # an import's, the C compiler's, Triton's or the check's
            reason = f"{_KERNELS} failed with {error!r:.300}"
            if hardware.split_context:
                raise SetupError(f"TOKENWIRE_SPLIT_CONTEXT can't be used: {reason}") from None
            if self._recurrence:
                raise Unsupported(reason) from None
            log.warning("attention will be slow, since %s", reason)
            return self._try_cache(partial(TensorCache, **tensors))
        self.can_be_captured = True
        self._tune(self)
        return partial(make_cache, split_context=bool(hardware.split_context))


def _set_attention(model: Any, name: str) -> None:
    """Not that of a vision model's towers, which run apart or are gone."""
    config, text_config = model.config, model.config.get_text_config()
    text = [key for key in config.sub_configs if getattr(config, key) is text_config]
    model.set_attn_implementation(dict.fromkeys(["", *text], name) if text else name)
