"""The block that a reply is filling, and the sequence in which a pass sees it. No tensors."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from tokenwire_workers.batch import SampledToken


@dataclass(frozen=True, slots=True)
class Canvas:
    """One sequence as a pass sees it: prompt, final tokens, the block and what follows."""

    key: Hashable
    tokens: list[int]
    logit_positions: list[int]  # the positions whose logits are needed
    settled: int  # the states of this many tokens will never change or be needed again


class Block:
    """A span of positions that is filled in any order, most confident first."""

    def __init__(self, size: int, eos_ids: Collection[int]) -> None:
        self.cells: list[SampledToken | None] = [None] * size
        self.passes = 0
        self._eos_ids = eos_ids

    @property
    def tokens(self) -> list[int | None]:
        """None for a hole. Nothing after an EOS can be part of the reply, so they end there."""
        tokens = [cell.token_id if cell else None for cell in self.cells]
        end = next((at for at, token in enumerate(tokens) if token in self._eos_ids), len(tokens))
        return tokens[: end + 1]

    @property
    def holes(self) -> list[int]:
        return [at for at, token in enumerate(self.tokens) if token is None]

    @property
    def prefix(self) -> list[SampledToken]:
        """What is committed before the first hole."""
        return list(filter(None, takewhile(bool, self.cells)))

    def commit(self, samples: list[SampledToken], threshold: float) -> list[SampledToken]:
        """Given a draw for each hole, keep those over the threshold, and at least the best."""
        confidences = [math.exp(sampled.logprob or 0) for sampled in samples]
        best = confidences.index(max(confidences))
        kept = [row for row, sure in enumerate(confidences) if sure > threshold or row == best]
        holes = self.holes
        for row in kept:
            self.cells[holes[row]] = samples[row]
        self.passes += 1
        return [samples[row] for row in kept]

    def has_run(self, length: int, before: Sequence[int]) -> bool:
        """Whether one token fills `length` adjacent positions, here and `before` the block."""
        runs = groupby([*before[-length:], *self.tokens])
        return any(token is not None and len(list(run)) >= length for token, run in runs)
