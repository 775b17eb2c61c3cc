"""Stops and deletes, which have to hold even if a failover loses Redis's last writes."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from tokenwire.bus.failures import Outage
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
    given: float


class Orders:
    """Carries out stops and deletes, and for a while repeats those that Redis shows no sign of."""

    def __init__(self, bus: GatewayBus) -> None:
        self._bus = bus
        self._recent: deque[_Order] = deque()

    async def give(
        self, carry_out: Callable[[str], Awaitable[Result]], address: str, *, deletes: bool = False
    ) -> Result:
        """`address` is that of a generation or a group."""
        record = await self._bus.record(address, "created")
        record = record or await self._bus.record(f"{address}-0", "created")
        result = await carry_out(address)
        if record:
            order = _Order(address, record["created"], deletes, carry_out, time.monotonic())
            self._recent.append(order)
        return result

    async def review_forever(self) -> None:
        outage = Outage("repeating stops")
        while True:
            await asyncio.sleep(_REVIEW_INTERVAL)
            if self._recent:
                with outage:
                    await self._review()

    async def _review(self) -> None:
        began, recent = time.monotonic(), list(self._recent)
        for start in range(0, len(recent), _BATCH):
            batch = recent[start : start + _BATCH]
            for position in await self._bus.run("undone", orders=[order[:3] for order in batch]):
                await batch[position - 1].carry_out(batch[position - 1].address)
        while self._recent and began - self._recent[0].given > _REVIEW_SECONDS:
            self._recent.popleft()
