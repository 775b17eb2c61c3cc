"""The stock transformers model over packed tokens, with our attention plugged in."""

import inspect
import logging
import os
import shutil
from collections.abc import Hashable
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AttentionInterface

from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.backends.kv_cache import Batch, Cache, CpuCache, Shape, TensorCache
from tokenwire_workers.backends.packed_linear import pack_model
from tokenwire_workers.batch import PAGE, Chunk, lay_out
from tokenwire_workers.kernels.cpu import attention as cpu
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.loading.hardware import Hardware

_IMPLEMENTATION = "tokenwire"
_PROBE_TOKENS = 12
_IGNORED = {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k"}

log = logging.getLogger(__name__)


class _Pass:
    """One forward pass: counts the layers as the model calls on them."""

    def __init__(self, cache: Cache, windows: list[int]) -> None:
        self.cache = cache
        self.windows = windows
        self.layer = 0


_current: ContextVar[_Pass] = ContextVar("pass")


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    for name, other in (others | {"attention_mask": attention_mask}).items():
        if isinstance(other, torch.Tensor) and name not in _IGNORED:
            raise Unsupported(f"its attention takes {name}")
    current = _current.get()
    _, heads, _, head_dim = query.shape
    window = others.get("sliding_window", current.windows[current.layer]) or 0
    params = AttentionParams(heads, float(scaling or head_dim**-0.5), window, float(softcap or 0))
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    out = current.cache.attend(current.layer, q, k, v, params)
    current.layer += 1
    return out[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)


def attention_windows(config: Any) -> list[int]:
    """How far back each layer sees, 0 for all the way."""
    rope = str(getattr(config, "rope_parameters", ""))
    if "'dynamic'" in rope or "'longrope'" in rope:
        raise Unsupported("its position encoding depends on the length of the whole sequence")
    # A config file may hold a window that its architecture takes no notice of.
    declared = "sliding_window" in inspect.signature(type(config)).parameters
    window = (config.sliding_window or 0) if declared else 0
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [window] * int(config.num_hidden_layers)
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has {', '.join(sorted(others))} layers")
    return [window if kind == "sliding_attention" else 0 for kind in kinds]


class _ShapeProbe:
    """Stands in for a cache, to learn what the model would put in one."""

    def __init__(self, device: torch.device) -> None:
        self.seen: list[tuple[int, ...]] = []
        self._device = device

    def begin(self, chunks: list[Chunk]) -> Batch:
        return Batch(*(torch.from_numpy(column).to(self._device) for column in lay_out(chunks, 1)))

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        if k.shape != v.shape:
            raise Unsupported("its keys and values differ in size")
        self.seen.append((q.shape[1], *k.shape[1:]))
        return torch.zeros_like(q)


class Batched:
    """Runs all sequences in one pass of any stock model whose attention can be replaced."""

    name = "batched"
    can_be_captured = False

    def __init__(self, model: Any, hardware: Hardware, max_tokens: int) -> None:
        if not model.is_backend_compatible():
            raise Unsupported("its attention can't be replaced")
        config = model.config.get_text_config()
        self._windows = attention_windows(config)
        self._model = model
        # Packed tokens have no padding, and looking for some (GPT-2 does) waits for the GPU.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        if hardware.is_cpu:
            pack_model(model, hardware.thread_pool)
            hardware.leave_cores_to_kernels(model)
        else:
            hardware.place(model)
        probe = [(7 * i + 3) % config.vocab_size for i in range(_PROBE_TOKENS)]
        try:
            model.set_attn_implementation("eager")
            expected = self._stock_logits(probe, hardware.device)
            model.set_attn_implementation(_IMPLEMENTATION)
            shape = self._find_shape(hardware.device)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise Unsupported(f"it doesn't run on packed tokens ({error})") from error
        self.cache = self._make_cache(shape, hardware, max_tokens)
        self._check(probe, expected, hardware.dtype)

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        return self.run(self.cache.begin(chunks))

    @torch.inference_mode()
    def run(self, batch: Batch) -> torch.Tensor:
        _current.set(_Pass(self.cache, self._windows))
        logits: torch.Tensor = self._model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            use_cache=False,
            logits_to_keep=batch.logit_rows,
        ).logits[0]
        # A few models take no notice of `logits_to_keep`.
        return (
            logits if len(logits) == len(batch.logit_rows) else logits[batch.logit_rows]
        ).float()

    def release(self, key: Hashable) -> None:
        pass

    @torch.inference_mode()
    def _stock_logits(self, tokens: list[int], device: torch.device) -> torch.Tensor:
        ids = torch.tensor([tokens], device=device)
        logits: torch.Tensor = self._model(input_ids=ids, use_cache=False).logits[0]
        return logits.float()

    def _find_shape(self, device: torch.device) -> Shape:
        self.cache = probe = _ShapeProbe(device)
        self.forward([Chunk(0, [0], 0, [0], 1)])
        if len(set(probe.seen)) != 1 or len(probe.seen) != len(self._windows):
            raise Unsupported("its layers don't all attend alike")
        return Shape(len(probe.seen), *probe.seen[0])

    def _make_cache(self, shape: Shape, hardware: Hardware, max_tokens: int) -> Cache:
        if hardware.is_cpu:
            page_bytes = shape.layers * cpu.page_bytes(shape.kv_heads, shape.head_dim)
            self.pages = hardware.count_pages(page_bytes, max_tokens)
            return CpuCache(shape, self.pages, hardware.thread_pool)
        page_bytes = (
            shape.layers * 2 * PAGE * shape.kv_heads * shape.head_dim * hardware.dtype.itemsize
        )
        self.pages = hardware.count_pages(page_bytes, max_tokens)
        if hardware.device.type == "cuda":
            # Triton builds a launcher for each kernel when it first runs.
            if find_spec("triton") and any(map(shutil.which, (os.getenv("CC", "gcc"), "clang"))):
                from tokenwire_workers.backends.triton_kv_cache import TritonCache

                self.can_be_captured = True
                return TritonCache(shape, self.pages, hardware.device, hardware.dtype)
            log.warning("attention will be slow: its CUDA kernel needs Triton and a C compiler")
        return TensorCache(shape, self.pages, hardware.device, hardware.dtype)

    def _check(self, tokens: list[int], expected: torch.Tensor, dtype: torch.dtype) -> None:
        """A model that mixes tokens outside attention would be silently wrong in a batch."""
        half = len(tokens) // 2
        self.forward([Chunk(0, tokens[:half], 0, [0], 1)])
        other = Chunk(1, tokens[::-1], 0, [1], 0)
        found = self.forward([other, Chunk(0, tokens[half:], half, [0], len(tokens) - half)])
        error = (found - expected[half:]).norm() / expected[half:].norm()
        if not error < (1e-3 if dtype == torch.float32 else 0.15):
            raise Unsupported(f"its logits in a batch are off by {error:.1%}")
