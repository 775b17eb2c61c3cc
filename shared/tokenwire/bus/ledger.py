"""What generations leave behind in Redis: usage, and the webhooks and spans that are owed."""

import json
from collections.abc import Collection, Mapping
from datetime import date, timedelta
from typing import Any, Literal, NamedTuple

from tokenwire.bus import keys
from tokenwire.bus.gateway import GatewayBus

_DAY_ZERO = date(1970, 1, 1)


class Place(NamedTuple):
    """Where a row of usage is."""

    day: date
    row: str  # its key, subject and model, as JSON


class OwedWebhook(NamedTuple):
    key: str
    name: str  # the same on every try
    about: dict[str, Any]  # see `owe_webhooks` in lua/lib/accounts.lua
    failures: int


class Ledger:
    """Reads usage, and takes webhooks and spans, for a gateway."""

    def __init__(self, bus: GatewayBus) -> None:
        self._bus = bus

    async def usage(
        self, whose: list[str], after: Place, last: date, count: int
    ) -> list[tuple[Place, list[int]]]:
        """Rows that begin with `whose`, each with its requests and its three kinds of tokens."""
        found = await self._bus.run(
            "usage",
            whose=whose,
            first=(after.day - _DAY_ZERO).days,
            after=after.row,
            last=(last - _DAY_ZERO).days,
            count=count,
        )
        return [(Place(_DAY_ZERO + timedelta(d), row), json.loads(sums)) for d, row, sums in found]

    async def totals(self, names: list[str]) -> dict[tuple[str, ...], int]:
        """Counters by metric, key and further labels; and the pending webhooks of `names`."""
        fields, pending = await self._bus.run("totals", tags=[_tag(name) for name in names])
        counters = zip(fields[::2], fields[1::2], strict=True)
        return {tuple(json.loads(field)): int(value) for field, value in counters} | {
            ("webhooks_pending", name): count for name, count in zip(names, pending, strict=True)
        }

    async def take_spans(self, count: int) -> list[dict[str, Any]]:
        return [json.loads(each) for each in await self._bus.run("take_spans", count=count)]

    async def take_webhooks(
        self, sending: Mapping[str, Collection[str]], most: int
    ) -> list[OwedWebhook]:
        """Renew what each key is `sending`, and take what is due, up to `most` at once for each."""
        asked = [
            {"key": key, "tag": _tag(key), "sending": list(names), "room": most - len(names)}
            for key, names in sending.items()
        ]
        taken = await self._bus.run("take_webhooks", keys=asked)
        return [OwedWebhook(key, name, json.loads(about), n) for key, name, about, n in taken]

    async def settle_webhook(
        self, owed: OwedWebhook, delivered: bool, wait: float
    ) -> Literal["delivered", "failed", "dropped"] | None:
        outcome: Literal["delivered", "failed", "dropped"] | None = await self._bus.run(
            "settle_webhook",
            key=owed.key,
            name=owed.name,
            delivered=delivered,
            wait=round(wait * 1000),
        )
        return outcome


def _tag(key: str) -> str:
    return keys.tenant_of(keys.address(key, ""))
