"""Computes grammars' masks beside the engine's thread, so that a slow one delays only its reply."""

import logging
import os
from concurrent.futures import Future
from functools import partial

from tokenwire.errors import TokenwireError
from tokenwire_workers.engine.threads import ThreadGroup
from tokenwire_workers.text.constraints.constraint import Choices, Constraint

# Slow masks could fill any number of cores, and the forward pass needs those.
_SLOW_THREADS = max(1, min(4, (os.cpu_count() or 1) // 4))
# More than quick masks need, since one may turn out slow and keep its thread.
_QUICK_THREADS = 4

log = logging.getLogger(__name__)


class MaskThreads:
    """Replies whose masks have been slow wait for threads of their own."""

    def __init__(self) -> None:
        self._quick = ThreadGroup(_QUICK_THREADS, "masks")
        self._slow = ThreadGroup(_SLOW_THREADS, "masks")

    def submit(self, key: str, constraint: Constraint) -> Future[Choices]:
        """Nobody else may use `constraint` until the future is done."""
        result: Future[Choices] = Future()
        threads = self._slow if constraint.is_slow else self._quick
        threads.add(key, partial(_compute, constraint, result))
        return result


def _compute(constraint: Constraint, result: Future[Choices]) -> None:
    if not result.set_running_or_notify_cancel():
        return
    try:
        result.set_result(constraint.choices())
    except TokenwireError as dead_end:
        result.set_exception(dead_end)
    except BaseException:  # which is what a panic in Rust raises
        log.exception("a mask failed")
        reason = "the grammar's mask failed; see the worker's log"
        result.set_exception(TokenwireError("engine_error", reason))
