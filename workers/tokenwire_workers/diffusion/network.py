"""What the diffusion decoder asks of a model."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import torch


@dataclass(frozen=True, slots=True)
class Canvas:
    """One sequence as a pass sees it: prompt, final tokens, the block and what follows."""

    key: Hashable
    tokens: list[int]
    logit_positions: list[int]  # the positions whose logits are needed
    settled: int  # the states of this many tokens will never change or be needed again


class Network(Protocol):
    """Turns canvases into logits, and may cache what has settled."""

    @property
    def page_use(self) -> tuple[int, int]:
        """Pages of the KV cache in use, and in all."""

    def cached(self, key: Hashable) -> int:
        """How many of a sequence's tokens need no computing."""

    def forward(self, canvases: list[Canvas]) -> torch.Tensor:
        """The logits asked for, in float32, canvas after canvas."""

    def release(self, key: Hashable) -> None:
        """Forget a sequence."""
