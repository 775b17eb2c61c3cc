"""Moves what must outlive a retired cell into another: usage, spend, counters and webhooks.

All are hashes. A numbered *batch* of one's fields is set aside in RETIRED, added to the other cell
unless that has had its number, and only then forgotten. So a move may be cut off at any point.
"""

import secrets
from typing import Any

from tokenwire.bus import keys
from tokenwire.bus.server.clients import AsyncClient, BlockingClient
from tokenwire.bus.server.failures import answer


def close(cell: BlockingClient) -> None:
    """Gateways send it no more work once they have read this."""
    cell.redis.hsetnx(keys.RETIRED, "id", secrets.token_hex(8))


def move(source: BlockingClient, target: BlockingClient, target_name: str) -> None:
    """If a move was cut off, `target` must be the cell that `unfinished_move` names."""
    hashes = [keys.METRICS, keys.TOTALS]
    for prefix in (keys.SPENT, keys.USAGE, keys.WEBHOOK):
        hashes += source.redis.scan_iter(prefix + "*", count=1000)
    for key in hashes:
        terms: dict[str, Any] = {"key": key, "into": target_name, "delivered": False}
        while batch := source.run("accounts/take_batch", **terms):
            terms["delivered"] = target.run("accounts/add_batch", batch)


def unfinished_move(source: BlockingClient) -> str | None:
    """The name of the cell that a batch was on its way to."""
    name = source.redis.hget(keys.RETIRED, "into")
    return None if name is None else str(name)


async def moves(client: AsyncClient) -> int:
    """Goes up when a batch is set aside, and again when it has arrived: odd while it is away."""
    return int(await answer(client.redis.hget(keys.RETIRED, "moves")) or 0)
