"""Tells the bus which generations have a viewer. The others pause."""

from typing import NamedTuple

from tokenwire.bus.accounts import limits
from tokenwire.bus.accounts.account import Account
from tokenwire.bus.messages import Task
from tokenwire.bus.server.clients import AsyncClient


class Progress(NamedTuple):
    state: str  # a protocol state, or "missing"
    seq: int
    position: int  # in the queue, from 1; 0 if not queued


async def watch(client: AsyncClient, addresses: list[str]) -> tuple[list[Task], list[Progress]]:
    tasks, reports = await client.run("lifecycle/watch", upkeep=True, addresses=addresses)
    return Task.each(tasks), [Progress(*report) for report in reports]


async def readmit(
    client: AsyncClient, address: str, account: Account = Account()
) -> tuple[list[Task], Progress]:
    """`watch` for a new viewer, who is refused if a paused generation has no room."""
    within = limits.arguments(client.settings, account, address)
    reply = await client.run("lifecycle/watch", addresses=[address], limits=within)
    if isinstance(reply[0], str):
        raise limits.refusal(client.settings, account, reply[0], reply[1])
    return Task.each(reply[0]), Progress(*reply[1][0])
