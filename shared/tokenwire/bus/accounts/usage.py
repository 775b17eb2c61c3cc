"""Reads what was used: by day for billing, and in all for metrics."""

import json
from datetime import date, timedelta
from typing import Any, NamedTuple

from tokenwire.bus import keys
from tokenwire.bus.server.clients import AsyncClient
from tokenwire.bus.server.failures import answer

_DAY_ZERO = date(1970, 1, 1)


class Place(NamedTuple):
    """Where a row of usage is."""

    day: date
    row: str  # its key, subject and model, as JSON


async def usage(
    client: AsyncClient, whose: list[str], after: Place, last: date, count: int
) -> list[tuple[Place, list[int]]]:
    """Rows that begin with `whose`, each with its requests and its three kinds of tokens."""
    days: dict[str, Any] = {"first": (after.day - _DAY_ZERO).days, "last": (last - _DAY_ZERO).days}
    found = await client.run("accounts/usage", whose=whose, after=after.row, count=count, **days)
    return [(Place(_DAY_ZERO + timedelta(day), row), json.loads(sums)) for day, row, sums in found]


async def counters(client: AsyncClient) -> dict[tuple[str, ...], int]:
    """The pool's metrics, by name, label and model."""
    fields = await answer(client.redis.hgetall(keys.METRICS))
    return {tuple(field.split(" ", 2)): int(value) for field, value in fields.items()}


async def totals(client: AsyncClient, names: list[str]) -> dict[tuple[str, ...], int]:
    """Counters by metric, key and further labels; and the pending webhooks of the keys `names`."""
    fields, pending = await client.run("accounts/totals", tags=list(map(keys.tag, names)))
    pairs = zip(fields[::2], fields[1::2], strict=True)
    return {tuple(json.loads(field)): int(value) for field, value in pairs} | {
        ("webhooks_pending", name): count for name, count in zip(names, pending, strict=True)
    }
