"""The one thread that runs the model, on the inputs of all callers together."""

import heapq
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from tokenwire.errors import TokenwireError
from tokenwire_workers.embedding.reader import Row

if TYPE_CHECKING:
    from tokenwire_workers.embedding.model import Encoder, Values

_PASS_ROWS = 256  # which also bounds a piece's result
_PADDING_SHARE = 24  # a pass's fixed cost is about that of this part of its tokens

log = logging.getLogger(__name__)


@dataclass(order=True)
class _Waiting:
    turn: int
    rows: list[Row] = field(compare=False)
    tokens: int = field(compare=False)
    alone: bool = field(compare=False)
    values: "dict[int, Values]" = field(compare=False, default_factory=dict)  # by row
    result: "Future[Values]" = field(compare=False, default_factory=Future)


def passes(rows: list[Row], budget: int) -> Iterator[list[int]]:
    """The rows' indices, shortest first, in runs that need little padding and fit the budget."""
    run: list[int] = []
    tokens = 0
    for index in sorted(range(len(rows)), key=lambda i: (str(rows[i].shared), rows[i].length)):
        row = rows[index]
        padding = len(run) * row.length - tokens
        fits = len(run) < _PASS_ROWS and (len(run) + 1) * row.length <= budget
        if run and not (
            fits and padding <= budget // _PADDING_SHARE and row.shared == rows[run[0]].shared
        ):
            yield run
            run, tokens = [], 0
        run.append(index)
        tokens += row.length
    yield run


class Batcher:
    """Takes pieces in the order in which they would end if every slot had an even share of it.

    So a query passes every large piece that waits, and no number of queries starves one.
    """

    def __init__(self, encoder: "Encoder") -> None:
        self.tokens_computed = 0
        self._encoder = encoder
        self._waiting: list[_Waiting] = []  # a heap
        self._arrived = threading.Condition()
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._loop, name="batcher", daemon=True)
        self._thread.start()

    def compute(self, rows: list[Row], alone: bool = False) -> "Values":
        """Blocks until the rows have been computed."""
        tokens = sum(row.length for row in rows)
        piece = _Waiting(self.tokens_computed + tokens * self._encoder.slots, rows, tokens, alone)
        with self._arrived:
            heapq.heappush(self._waiting, piece)
            self._arrived.notify()
        return piece.result.result()

    def release(self, fences: list[str]) -> None:
        """A piece is soon done, so a worker that is leaving finishes what it has."""

    def is_healthy(self, longest_step: float) -> bool:
        since = self._busy_since
        return self._thread.is_alive() and (not since or time.monotonic() - since < longest_step)

    def _loop(self) -> None:
        while self._run(self._take()):
            self._busy_since = None

    def _take(self) -> list[_Waiting]:
        with self._arrived:
            self._arrived.wait_for(lambda: self._waiting)
            batch = [heapq.heappop(self._waiting)]
            room = 0 if batch[0].alone else self._encoder.pass_tokens - batch[0].tokens
            while self._waiting and self._waiting[0].tokens <= room and not self._waiting[0].alone:
                batch.append(heapq.heappop(self._waiting))
                room -= batch[-1].tokens
        return batch

    def _run(self, batch: list[_Waiting]) -> bool:
        """Returns whether the device can go on."""
        rows = [row for piece in batch for row in piece.rows]
        places = [(piece, at) for piece in batch for at in range(len(piece.rows))]
        try:
            for run in passes(rows, self._encoder.pass_tokens):
                self._busy_since = time.monotonic()
                computed = self._encoder.run([rows[index] for index in run])
                for index, values in zip(run, computed, strict=True):
                    piece, at = places[index]
                    piece.values[at] = values
                    self.tokens_computed += rows[index].length
                    if len(piece.values) == len(piece.rows):  # it waits for no later pass
                        in_order = [piece.values[at] for at in sorted(piece.values)]
                        piece.result.set_result(np.stack(in_order))
        except Exception:
            log.exception("a pass has failed")
            if not self._encoder.is_sound():
                return False
            if len(batch) > 1:  # only the one that fails by itself is failed
                left = [piece for piece in batch if not piece.result.done()]
                return all(self._run([replace(piece, values={})]) for piece in left)
            failure = TokenwireError("engine_error", "the model failed on these inputs")
            batch[0].result.set_exception(failure)
        return True
