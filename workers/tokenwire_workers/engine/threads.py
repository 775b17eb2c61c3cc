"""Threads for work beside the engine's, shared fairly between keys."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from tokenwire_workers.text.constraints.threads import start_with_deep_stack

_IDLE_SECONDS = 10  # after which a thread ends

Job = Callable[[], object]

log = logging.getLogger(__name__)


class ThreadGroup:
    """A few threads at which keys take turns. A key has at most one of them at a time."""

    def __init__(self, most_threads: int, name: str) -> None:
        self._name = name
        self._spare_threads = most_threads
        self._idle_threads = 0
        self._jobs: dict[str, deque[Job]] = {}  # of each key that has a thread or waits for one
        self._turns: deque[str] = deque()
        self._changed = threading.Condition()

    def add(self, key: str, job: Job) -> None:
        with self._changed:
            if key not in self._jobs:
                self._jobs[key] = deque()
                self._turns.append(key)
                self._changed.notify()
                if len(self._turns) > self._idle_threads and self._spare_threads:
                    self._spare_threads -= 1
                    start_with_deep_stack(self._work, self._name)
            self._jobs[key].append(job)

    def _work(self) -> None:
        key = None
        while turn := self._next_turn(key):
            key, job = turn
            try:
                job()
            except Exception:
                log.exception("a job on the threads for %s failed", self._name)

    def _next_turn(self, last: str | None) -> tuple[str, Job] | None:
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
