"""What the engine asks of a back end."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tokenwire_workers.batch import PAGE as PAGE
from tokenwire_workers.batch import Chunk as Chunk

if TYPE_CHECKING:
    import torch


class Unsupported(Exception):
    """This back end can't run this model; a more general one may."""


@dataclass(frozen=True)
class Rules:
    """What a scheduler must know of a back end, besides its pages."""

    shares_pages: bool = True  # else each sequence has a cache of its own, which pages only count
    takes_chunks: bool = True  # else a prompt is best given whole
    rope_switch: int | None = None  # a sequence longer than this has other keys from its start
    # Proposals may fill a step to this many rows, which take about twice as long as one. It is 0
    # where a wrong proposal can't be taken back.
    proposal_rows: int = 16
    recent_pages: int = 0  # the size of the second pool, if there is one: see `causal/recent.py`
    window: int = 0  # of the layers in that pool. It is 0 if the pool holds recurrent states

    @property
    def reach(self) -> int:
        """How many of that pool's pages before its own a token may read."""
        return math.ceil((self.window - 1) / PAGE) if self.window else 1


class Backend(Protocol):
    """Turns chunks of tokens into logits, and keeps the state of their sequences."""

    name: str
    pages: int
    rules: Rules

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        """The logits asked for, in float32, chunk after chunk. Valid until the next call."""

    def release(self, key: Hashable) -> None:
        """Forget a sequence."""
