"""The stock model with one stock cache per request: slow, but it runs every causal model."""

import inspect
from collections.abc import Hashable
from typing import Any

import torch

from tokenwire_workers.batch import Chunk
from tokenwire_workers.loading.hardware import Hardware

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Plain:
    """Runs one sequence at a time through the unchanged transformers model."""

    name = "plain"
    pages = 0

    def __init__(self, model: Any, hardware: Hardware) -> None:
        hardware.place(model)
        self._model = model
        self._device = hardware.device
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), "")
        # LongRoPE rotates every position differently once the sequence is longer than this.
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        long = rope.get("rope_type") == "longrope"
        self._rope_switch = rope["original_max_position_embeddings"] if long else -1
        self._states: dict[Hashable, tuple[Any, list[int]]] = {}

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        return torch.cat([self._run(chunk) for chunk in chunks])

    def _run(self, chunk: Chunk) -> torch.Tensor:
        cache, tokens = self._states[chunk.key] if chunk.start else (None, [])
        tokens += chunk.tokens
        if chunk.start <= self._rope_switch < chunk.end:
            cache = None
        # A model that returns no cache reads its whole sequence again.
        start = 0 if cache is None else chunk.start
        optional = {
            "position_ids": torch.arange(start, chunk.end, device=self._device)[None],
            "logits_to_keep": max(1, chunk.num_logits),
            "use_cache": True,
            self._cache_name: cache,
        }
        output = self._model(
            input_ids=torch.tensor([tokens[start:]], device=self._device),
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        self._states[chunk.key] = (cache if self._cache_name else None, tokens)
        logits: torch.Tensor = output.logits[0]
        return logits[len(logits) - chunk.num_logits :].float()

    def release(self, key: Hashable) -> None:
        self._states.pop(key, None)
