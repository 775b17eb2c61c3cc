"""What the engine asks of a back end."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Protocol

from tokenwire_workers.batch import PAGE as PAGE
from tokenwire_workers.batch import Chunk as Chunk

if TYPE_CHECKING:
    import torch


class Unsupported(Exception):
    """This back end can't run this model; a more general one may."""


class Backend(Protocol):
    """Turns chunks of tokens into logits, and keeps the state of their sequences."""

    name: str
    pages: int  # 0 if it keeps a cache of its own, and so takes each prompt whole

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        """The logits asked for, in float32, chunk after chunk. Valid until the next call."""

    def release(self, key: Hashable) -> None:
        """Forget a sequence."""
