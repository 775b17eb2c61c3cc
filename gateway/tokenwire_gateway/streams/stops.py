"""Stops and deletes, which have to hold even if a failover loses Redis's last writes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeVar

from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.server.failures import Outage, carrying_on
from tokenwire.errors import TokenwireError

Result = TypeVar("Result")
_REVIEW_INTERVAL = 0.5
_REVIEW_SECONDS = 30
_BATCH = 200  # a longer script would hold up the workers' appends


class _Stop(NamedTuple):
    address: str
    created: str  # tells its generation from a later one with the same id
    deletes: bool
    action: Callable[[str], Awaitable[object]]


class Stops:
    """Carries out stops and deletes, and for a while repeats those that Redis shows no sign of."""

    def __init__(self, bus: GatewayBus) -> None:
        self._bus = bus
        self._recent: dict[tuple[str, bool], tuple[_Stop, float]] = {}  # each once, however often

    async def stop(self, address: str) -> str | None:
        return await self._apply(self._bus.stop, address)

    async def fail(self, address: str, error: TokenwireError) -> None:
        await self._apply(partial(self._bus.fail, error=error), address)

    async def erase(self, address: str) -> bool:
        return await self._apply(self._bus.erase, address, deletes=True)

    async def _apply(
        self, action: Callable[[str], Awaitable[Result]], address: str, *, deletes: bool = False
    ) -> Result:
        """`address` is that of a generation or a group."""
        record = await self._bus.record(address, "created")
        record = record or await self._bus.record(f"{address}-0", "created")
        result = await action(address)
        if record:
            stop = _Stop(address, record["created"], deletes, action)
            self._recent[address, deletes] = stop, time.monotonic()
        return result

    async def review_forever(self) -> None:
        outage = Outage("repeating stops")
        while True:
            await asyncio.sleep(_REVIEW_INTERVAL)
            if self._recent:
                with carrying_on("repeating stops"), outage:
                    await self._review()

    async def _review(self) -> None:
        began, recent = time.monotonic(), [stop for stop, _ in self._recent.values()]
        for start in range(0, len(recent), _BATCH):
            batch = recent[start : start + _BATCH]
            for index in await self._bus.undone([stop[:3] for stop in batch]):
                with carrying_on("repeating a stop"):
                    await batch[index].action(batch[index].address)
        kept = self._recent.items()
        self._recent = {name: each for name, each in kept if began - each[1] <= _REVIEW_SECONDS}
