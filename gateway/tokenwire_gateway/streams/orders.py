"""Stops and deletes, which have to hold even if a failover loses Redis's last writes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from tokenwire.bus.failures import Outage, carrying_on
from tokenwire.bus.gateway import GatewayBus

Result = TypeVar("Result")
_REVIEW_INTERVAL = 0.5
_REVIEW_SECONDS = 30
_BATCH = 200  # a longer script would hold up the workers' appends


class _Order(NamedTuple):
    address: str
    created: str  # tells its generation from a later one with the same id
    deletes: bool
    carry_out: Callable[[str], Awaitable[object]]


class Orders:
    """Carries out stops and deletes, and for a while repeats those that Redis shows no sign of."""

    def __init__(self, bus: GatewayBus) -> None:
        self._bus = bus
        self._recent: dict[tuple[str, bool], tuple[_Order, float]] = {}  # each once, however often

    async def give(
        self, carry_out: Callable[[str], Awaitable[Result]], address: str, *, deletes: bool = False
    ) -> Result:
        """`address` is that of a generation or a group."""
        record = await self._bus.record(address, "created")
        record = record or await self._bus.record(f"{address}-0", "created")
        result = await carry_out(address)
        if record:
            order = _Order(address, record["created"], deletes, carry_out)
            self._recent[address, deletes] = order, time.monotonic()
        return result

    async def review_forever(self) -> None:
        outage = Outage("repeating stops")
        while True:
            await asyncio.sleep(_REVIEW_INTERVAL)
            if self._recent:
                with carrying_on("repeating stops"), outage:
                    await self._review()

    async def _review(self) -> None:
        began, recent = time.monotonic(), [order for order, _ in self._recent.values()]
        for start in range(0, len(recent), _BATCH):
            batch = recent[start : start + _BATCH]
            for position in await self._bus.run("undone", orders=[order[:3] for order in batch]):
                with carrying_on("repeating a stop"):
                    await batch[position - 1].carry_out(batch[position - 1].address)
        kept = self._recent.items()
        self._recent = {name: each for name, each in kept if began - each[1] <= _REVIEW_SECONDS}
