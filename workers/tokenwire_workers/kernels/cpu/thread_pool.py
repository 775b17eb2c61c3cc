"""Several threads in one kernel, without barriers.

All threads run the same phases, and take each phase's items from a shared board. A thread waits
only for items that another has begun. One that has lost its core to the gateway or to Redis holds
nothing up: when it comes back, it skips what is done.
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
_TAKEN, _FINISHED, _THREADS = 0, _LINE, 2 * _LINE
_SPINS = 1000  # before a waiting thread offers its core
_YIELDS = 300  # before it sleeps: longer than any item takes
_SLEEP_MICROSECONDS = 30
_WORTH_SHARING = 2_000_000  # multiply-adds: less is done before a helper has woken

_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@intrinsic
def _read(typing: Any, board: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(emit_address(context, builder, board, *args), "acquire", 8)

    return types.int64(board, types.intp), emit


@intrinsic
def _increment(typing: Any, board: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_address(context, builder, board, *args)
        return builder.atomic_rmw("add", address, args[1].type(1), "acq_rel")

    return types.int64(board, types.intp), emit


@intrinsic
def _increment_from(typing: Any, board: Any, at: Any, old: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_address(context, builder, board, *args[:2])
        new = builder.add(args[2], args[2].type(1))
        return builder.extract_value(builder.cmpxchg(address, args[2], new, "seq_cst"), 1)

    return types.boolean(board, types.intp, types.int64), emit


@kernel
def wait(board: WorkCounters, thread: int) -> None:
    """Until every item of the phases that this thread has left is finished."""
    spins = 0
    while _read(board, _FINISHED) < board[_THREADS + thread * _LINE]:
        spins += 1
        if spins > _SPINS + _YIELDS:
            # The thread with the item has lost its core. Linux moves it here only if this is idle.
            _sleep(_SLEEP_MICROSECONDS)
        elif spins > _SPINS:
            _sched_yield()


@kernel
def take(board: WorkCounters, thread: int, items: int) -> bool:
    """Finish the item in hand and take another of this phase's `items`, if one is left."""
    phase_start = _THREADS + thread * _LINE
    holding = phase_start + 1
    if board[holding]:
        _increment(board, _FINISHED)
    else:
        wait(board, thread)
    while True:
        taken = _read(board, _TAKEN)
        if taken >= board[phase_start] + items:
            board[holding] = 0
            board[phase_start] += items
            return False
        if _increment_from(board, _TAKEN, taken):
            board[holding] = taken - board[phase_start] + 1
            return True


@kernel
def current_item(board: WorkCounters, thread: int) -> int:
    """The item that `take` took, counted from the start of its phase."""
    return int(board[_THREADS + thread * _LINE + 1]) - 1


class ThreadPool:
    """The calling thread and its helpers."""

    def __init__(self, threads: int) -> None:
        self.size = threads
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(threads - 1)]
        for thread, inbox in enumerate(self._inboxes, 1):
            threading.Thread(target=_help, args=(inbox, thread), name="kernel", daemon=True).start()

    def run(self, work: int, function: Callable[..., None], *args: Any) -> None:
        """Call `function(board, thread, *args)` on all threads. `work` is in multiply-adds."""
        # A new board each time: a helper may still be on its way through the last one.
        board = np.zeros(_THREADS + self.size * _LINE, np.int64)
        if work >= _WORTH_SHARING:
            for inbox in self._inboxes:
                inbox.put((function, board, args))
        function(board, 0, *args)


def _help(inbox: SimpleQueue[Any], thread: int) -> None:
    while True:
        function, board, args = inbox.get()
        function(board, thread, *args)
        del args
