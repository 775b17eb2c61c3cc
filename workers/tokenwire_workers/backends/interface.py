"""What the engine asks of a back end."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch

PAGE = 32  # tokens in a page of the KV cache


class Unsupported(Exception):
    """This back end can't run this model; a more general one may."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, all of whose earlier tokens have been computed."""

    key: Hashable
    tokens: list[int]
    start: int
    pages: list[int]
    wanted: int  # how many of the last tokens need their logits

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Backend(Protocol):
    name: str
    pages: int  # 0 if it keeps a cache of its own, and so takes each prompt whole

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        """The wanted logits in float32, chunk after chunk. They hold until the next call."""

    def release(self, key: Hashable) -> None:
        """Forget a sequence."""
