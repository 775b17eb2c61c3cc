"""Tells a wait for Redis from one that an event loop has caused itself."""

import asyncio
import time

_TICK = 0.05


class Stalls:
    """Adds up by how much the running event loop is late."""

    def __init__(self) -> None:
        self._total = 0.0
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def seconds(self) -> float:
        """Since it was first asked."""
        if not self._timer:
            self._wait()
        return self._total + max(0.0, time.monotonic() - self._due)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _wait(self) -> None:
        self._due = time.monotonic() + _TICK
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._total = self.seconds()
        self._wait()
