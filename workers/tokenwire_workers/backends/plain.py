"""The stock model with one stock cache per request: slow, but it runs every causal model."""

import inspect
import logging
import math
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from tokenwire_workers.backends.images import showing_images
from tokenwire_workers.backends.interface import Rules
from tokenwire_workers.backends.long_rope import install_long_rope
from tokenwire_workers.backends.packed_linear import pack_experts
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.loading.config import rope_switch
from tokenwire_workers.loading.hardware import Hardware, is_quantised

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# Streams take turns, so each one more slows all the others.
_CPU_SLOTS, _GPU_SLOTS = 4, 8
_PROBE_TOKENS = 8

log = logging.getLogger(__name__)


class Plain:
    """Runs one sequence at a time through the unchanged transformers model."""

    name = "plain"

    def __init__(self, model: Any, hardware: Hardware, context: int) -> None:
        if hardware.is_cpu and not is_quantised(model):
            pack_experts(model, hardware.thread_pool)
        hardware.place(model)
        self.model = model
        self._device = hardware.device
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), "")
        self._long_rope = install_long_rope(model)
        self._states: dict[Hashable, tuple[Any, list[int]]] = {}
        config = model.config.get_text_config()
        probe = [(7 * i + 3) % config.vocab_size for i in range(min(context, _PROBE_TOKENS))]
        self.rules = Rules(False, self._takes_chunks(probe), rope_switch(config), proposal_rows=0)
        if not self.rules.takes_chunks:
            log.warning(
                "this model takes each prompt in one step; if a long one could outlast "
                "TOKENWIRE_HANG_TIMEOUT, raise that or lower TOKENWIRE_MAX_CONTEXT"
            )

        # A recurrent layer's state has one size, while keys and values grow with each token.
        one, two = (self._measure_cache(probe[:length]) for length in (1, 2))
        token_bytes = max(1, two - one)
        state_bytes = max(1, one - token_bytes)
        hardware.limit_batch(_CPU_SLOTS if hardware.is_cpu else _GPU_SLOTS, state_bytes)
        max_tokens, reserved = hardware.max_batch * context, hardware.max_batch * state_bytes
        pages = hardware.count_pages(token_bytes * PAGE, max_tokens, reserved)
        self.pages = min(pages, hardware.max_batch * math.ceil(context / PAGE))

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        return torch.cat([self._run(piece) for chunk in chunks for piece in self._cut(chunk)])

    def release(self, key: Hashable) -> None:
        self._states.pop(key, None)

    def _cut(self, chunk: Chunk) -> list[Chunk]:
        """A prompt that is scored comes in chunks whatever the rules, to bound its logits."""
        if self.rules.takes_chunks or not chunk.start or self._states[chunk.key][0] is None:
            return [chunk]
        first_wanted = chunk.end - chunk.num_logits
        return [
            replace(chunk, tokens=[token], start=at, num_logits=int(at >= first_wanted))
            for at, token in enumerate(chunk.tokens, chunk.start)
        ]

    @torch.inference_mode()
    def _run(self, chunk: Chunk) -> torch.Tensor:
        cache, tokens = self._states[chunk.key] if chunk.start else (None, [])
        tokens += chunk.tokens
        if self._long_rope:
            length = max(chunk.length, chunk.end)
            self._long_rope.lengths = torch.tensor([length], device=self._device)
        # A model that returns no cache reads its whole sequence again.
        positions = range(chunk.end) if cache is None else chunk.rotary_span
        optional = {
            "position_ids": torch.tensor([positions], device=self._device),
            "logits_to_keep": max(1, chunk.num_logits),
            "use_cache": True,
            self._cache_name: cache,
        }
        with showing_images(self.model, [chunk]) if chunk.shown else nullcontext():
            output = self.model(
                input_ids=torch.tensor([tokens[-len(positions) :]], device=self._device),
                **{name: value for name, value in optional.items() if name in self._accepted},
            )
        cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        self._states[chunk.key] = (cache if self._cache_name else None, tokens)
        logits: torch.Tensor = output.logits[0]
        return logits[len(logits) - chunk.num_logits :].float()

    def _takes_chunks(self, tokens: list[int]) -> bool:
        """Some recurrent layers go on from their state only when given a single token."""
        length, half = len(tokens), len(tokens) // 2

        def logits(*cuts: int) -> torch.Tensor:
            spans = pairwise((0, *cuts, length))
            chunks = [Chunk(self, tokens[a:b], a, [], b - a, length) for a, b in spans]
            return torch.cat([self._run(chunk) for chunk in chunks])[half:]

        whole = logits()
        if self._states[self][0] is None:
            return False
        rounding = (logits(*range(half, length)) - whole).norm()
        try:
            error = (logits(half) - whole).norm()
        except (AssertionError, IndexError, RuntimeError, ValueError):
            return False
        return bool(error <= max(3 * rounding, 1e-4 * whole.norm()))

    def _measure_cache(self, tokens: list[int]) -> int:
        self._run(Chunk(self, tokens, 0, [], 1))
        return _count_bytes(self._states.pop(self)[0], set())


def _count_bytes(value: Any, seen: set[int]) -> int:
    """The size of all tensors in a cache, whose class differs from model to model."""
    if id(value) in seen or isinstance(value, type | torch.nn.Module):
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return sum(_count_bytes(each, seen) for each in value)
