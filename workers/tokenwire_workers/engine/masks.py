"""Computes grammars' masks beside the engine's thread, so that a slow one delays only its reply."""

import logging
import os
import threading
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from tokenwire.errors import TokenwireError
from tokenwire_workers.text.constraints.constraint import Choices, Constraint
from tokenwire_workers.text.constraints.threads import start_with_deep_stack

# Slow masks could fill any number of cores, and the forward pass needs those.
_SLOW_THREADS = max(1, min(4, (os.cpu_count() or 1) // 4))
# More than quick masks need, since one may turn out slow and keep its thread.
_QUICK_THREADS = 4
_IDLE_SECONDS = 10  # after which a thread ends

log = logging.getLogger(__name__)


class _Job(NamedTuple):
    constraint: Constraint
    result: Future[Choices]


class _ThreadGroup:
    """A few threads at which keys take turns. A key has at most one of them at a time."""

    def __init__(self, most_threads: int) -> None:
        self._spare_threads = most_threads
        self._idle_threads = 0
        self._jobs: dict[str, deque[_Job]] = {}  # of each key that has a thread or waits for one
        self._turns: deque[str] = deque()
        self._changed = threading.Condition()

    def add(self, key: str, job: _Job) -> None:
        with self._changed:
            if key not in self._jobs:
                self._jobs[key] = deque()
                self._turns.append(key)
                self._changed.notify()
                if len(self._turns) > self._idle_threads and self._spare_threads:
                    self._spare_threads -= 1
                    start_with_deep_stack(self._work, "masks")
            self._jobs[key].append(job)

    def _work(self) -> None:
        key = None
        while turn := self._next_turn(key):
            key, (constraint, result) = turn
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(constraint.choices())
                except TokenwireError as dead_end:
                    result.set_exception(dead_end)
                except BaseException:  # which is what a panic in Rust raises
                    log.exception("a mask failed")
                    reason = "the grammar's mask failed; see the worker's log"
                    result.set_exception(TokenwireError("engine_error", reason))

    def _next_turn(self, last: str | None) -> tuple[str, _Job] | None:
        with self._changed:
            if last is not None and self._jobs[last]:
                self._turns.append(last)
            elif last is not None:
                del self._jobs[last]
            self._idle_threads += 1
            self._changed.wait_for(lambda: self._turns, _IDLE_SECONDS)
            self._idle_threads -= 1
            if not self._turns:
                self._spare_threads += 1
                return None
            key = self._turns.popleft()
            return key, self._jobs[key].popleft()


class MaskThreads:
    """Replies whose masks have been slow wait for threads of their own."""

    def __init__(self) -> None:
        self._quick, self._slow = _ThreadGroup(_QUICK_THREADS), _ThreadGroup(_SLOW_THREADS)

    def submit(self, key: str, constraint: Constraint) -> Future[Choices]:
        """Nobody else may use `constraint` until the future is done."""
        job = _Job(constraint, Future())
        (self._slow if constraint.is_slow else self._quick).add(key, job)
        return job.result
