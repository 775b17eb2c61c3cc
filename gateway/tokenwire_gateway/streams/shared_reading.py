"""One reading of Redis for all who ask at about the same time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class SharedReading(Generic[Result]):
    """Reads at a bounded rate, however many ask. Nobody gets a reading begun before they asked."""

    def __init__(self, read: Callable[[], Awaitable[Result]], rest: float) -> None:
        """`rest` is the time in seconds from the end of one reading to the start of the next."""
        self._read, self._rest = read, rest
        self._next: asyncio.Task[Result] | None = None
        self._reading = asyncio.Lock()
        self._rested_at = 0.0

    async def __call__(self) -> Result:
        if self._next is None:
            self._next = asyncio.create_task(self._read_when_rested())
            # If all who asked have left, its failure is nobody's news.
            self._next.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._next)

    async def _read_when_rested(self) -> Result:
        async with self._reading:
            await asyncio.sleep(self._rested_at - time.monotonic())
            self._next = None
            try:
                return await self._read()
            finally:
                self._rested_at = time.monotonic() + self._rest
