"""Our attention, as transformers calls it, and a probe of what a model asks of it."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from tokenwire_workers.backends.images import attend_both_ways
from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.backends.kv_cache import Batch, Cache, Shape, States
from tokenwire_workers.batch import Chunk, lay_out
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.loading.config import rope_switch

IMPLEMENTATION = "tokenwire"
_IGNORED = {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k"}


@dataclass
class Pass:
    """One forward pass: counts the layers as the model calls on them."""

    cache: Cache
    windows: list[int]
    cache_layers: list[int]  # where each of the model's layers has its keys and values
    chunks: Sequence[Chunk] = ()  # only if some of them hold images
    max_window: int | None = None  # only for the check at start-up
    recurrence: Any = None  # a `Recurrence`, if the model has recurrent layers
    layer: int = 0


current_pass: ContextVar[Pass] = ContextVar("pass")


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,  # transformers' name for sinks
    **others: Any,
) -> tuple[torch.Tensor, None]:
    for name, other in (others | {"attention_mask": attention_mask}).items():
        if isinstance(other, torch.Tensor) and name not in _IGNORED:
            raise Unsupported(f"its attention takes {name}")
    current = current_pass.get()
    _, heads, _, head_dim = query.shape
    window = others.get("sliding_window", current.windows[current.layer]) or 0
    window = min(window, current.max_window or window)
    params = AttentionParams(heads, float(scaling or head_dim**-0.5), window, float(softcap or 0))
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    layer = current.cache_layers[current.layer]
    out = current.cache.attend(layer, States(q, k, v, s_aux), params)
    if window:
        attend_both_ways(current.chunks, current.cache, layer, q, params, out)
    current.layer += 1
    return out[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


def attention_windows(config: Any, other_kinds: Collection[str] = ()) -> list[int]:
    """How far back each layer that attends sees, 0 for all the way."""
    rope = str(getattr(config, "rope_parameters", ""))
    if "'dynamic'" in rope or ("'longrope'" in rope and not rope_switch(config)):
        raise Unsupported("its position encoding depends on the length of the whole sequence")
    # A config file may hold a window that its architecture takes no notice of.
    declared = "sliding_window" in inspect.signature(type(config)).parameters
    window = (config.sliding_window or 0) if declared else 0
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [window] * int(config.num_hidden_layers)
    kinds = [kind for kind in kinds if kind not in other_kinds]
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has {', '.join(sorted(others))} layers")
    return [window if kind == "sliding_attention" else 0 for kind in kinds]


class ShapeProbe:
    """Stands in for a cache, to learn what the model would put in one."""

    def __init__(self, device: torch.device) -> None:
        self.shapes: list[Shape] = []
        self.cache_layers: list[int] = []
        self.windows: dict[int, set[int]] = defaultdict(set)  # by layer of the cache
        self.kinds: set[tuple[Shape, AttentionParams, bool]] = set()  # the last: it has sinks
        self._device = device
        self._seen: dict[tuple[int, int, Shape], int] = {}
        self._kept: list[States] = []  # so that no later tensor gets the address of one

    def begin(self, chunks: list[Chunk]) -> Batch:
        return Batch(*(torch.from_numpy(column).to(self._device) for column in lay_out(chunks, 1)))

    def attend(self, layer: int, states: States, params: AttentionParams) -> torch.Tensor:
        q, k, v, sinks = states
        if k.shape != v.shape:
            raise Unsupported("its keys and values differ in size")
        # A layer that is handed an earlier one's very keys and values needs no room of its own.
        shape = Shape(q.shape[1], *k.shape[1:])
        self.kinds.add((shape, params, sinks is not None))
        identity = (k.data_ptr(), v.data_ptr(), shape)
        if identity not in self._seen:
            self._seen[identity] = len(self.shapes)
            self.shapes.append(shape)
            self._kept.append(states)
        self.cache_layers.append(self._seen[identity])
        self.windows[self._seen[identity]].add(params.window)
        return torch.zeros_like(q)

    def gather(self, layer: int, chunk: Chunk, places: range) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError  # it is shown no image
