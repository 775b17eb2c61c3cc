"""Several threads in one kernel, without barriers.

All threads run the same phases, and take each phase's items through shared counters. A thread
waits only for items that another has begun. One that has lost its core to the gateway or to Redis
holds nothing up: when it comes back, it skips what is done.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from tokenwire_workers.kernels.cpu.compiler import intrinsic, kernel
from tokenwire_workers.kernels.cpu.vectors import emit_address

WorkCounters = NDArray[np.int64]

_LINE = 16  # counters sit on cache lines of their own
_TAKEN, _FINISHED = 0, _LINE  # items, counted over all phases
_THREADS = 2 * _LINE  # from here, a line for each thread, which holds:
_PHASE_START = 0  # the number of items in the phases that it has left
_CURRENT = 1  # its current item plus one, or 0 for none
_SPINS = 1000  # before a waiting thread offers its core
_YIELDS = 300  # before it sleeps: longer than any item takes
_SLEEP_MICROSECONDS = 30
_WORTH_SHARING = 2_000_000  # multiply-adds: less is done before a helper has woken

_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@intrinsic
def _read(typing: Any, counters: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(emit_address(context, builder, counters, *args), "acquire", 8)

    return types.int64(counters, types.intp), emit


@intrinsic
def _increment(typing: Any, counters: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_address(context, builder, counters, *args)
        return builder.atomic_rmw("add", address, args[1].type(1), "acq_rel")

    return types.int64(counters, types.intp), emit


@intrinsic
def _compare_and_increment(typing: Any, counters: Any, at: Any, old: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_address(context, builder, counters, *args[:2])
        new = builder.add(args[2], args[2].type(1))
        return builder.extract_value(builder.cmpxchg(address, args[2], new, "seq_cst"), 1)

    return types.boolean(counters, types.intp, types.int64), emit


@kernel
def wait(counters: WorkCounters, thread: int) -> None:
    """Until every item of the phases that this thread has left is finished."""
    spins = 0
    while _read(counters, _FINISHED) < counters[_THREADS + thread * _LINE + _PHASE_START]:
        spins += 1
        if spins > _SPINS + _YIELDS:
            # The thread with the item has lost its core. Linux moves it here only if this is idle.
            _sleep(_SLEEP_MICROSECONDS)
        elif spins > _SPINS:
            _sched_yield()


@kernel
def take(counters: WorkCounters, thread: int, items: int) -> bool:
    """Finish the current item and take another of this phase's `items`, if one is left."""
    line = _THREADS + thread * _LINE
    phase_start, current = line + _PHASE_START, line + _CURRENT
    if counters[current]:
        _increment(counters, _FINISHED)
    else:
        wait(counters, thread)
    while True:
        taken = _read(counters, _TAKEN)
        if taken >= counters[phase_start] + items:
            counters[current] = 0
            counters[phase_start] += items
            return False
        if _compare_and_increment(counters, _TAKEN, taken):
            counters[current] = taken - counters[phase_start] + 1
            return True


@kernel
def current_item(counters: WorkCounters, thread: int) -> int:
    """The item that `take` took, counted from the start of its phase."""
    return int(counters[_THREADS + thread * _LINE + _CURRENT]) - 1


@kernel
def count_threads(counters: WorkCounters) -> int:
    return (len(counters) - _THREADS) // _LINE


class ThreadPool:
    """Runs one kernel on the calling thread and its helper threads at once."""

    def __init__(self, threads: int) -> None:
        self.size = threads
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(threads - 1)]
        for thread, inbox in enumerate(self._inboxes, 1):
            threading.Thread(target=_help, args=(inbox, thread), name="kernel", daemon=True).start()

    def run(self, work: int, function: Callable[..., None], *args: Any) -> None:
        """Call `function(counters, thread, *args)` on all threads. `work` counts multiply-adds."""
        # New counters each time: a helper may still be on its way through the last call.
        counters = np.zeros(_THREADS + self.size * _LINE, np.int64)
        if work >= _WORTH_SHARING:
            for inbox in self._inboxes:
                inbox.put((function, counters, args))
        function(counters, 0, *args)


def _help(inbox: SimpleQueue[Any], thread: int) -> None:
    while True:
        function, counters, args = inbox.get()
        function(counters, thread, *args)
        del args
