"""Looks after what no worker does: lapsed leases, timeouts, pauses and preemption."""

import time
from contextlib import suppress
from itertools import islice

from tokenwire.bus.lifecycle.create import Creator, milliseconds
from tokenwire.bus.messages import Task
from tokenwire.bus.server.clients import AsyncClient

_CALLS = 5
_WITHDRAWALS = 100  # in one call


async def sweep(client: AsyncClient, creator: Creator) -> list[Task]:
    """Goes on for a few calls while more is due, unless tasks are waiting to be sent."""
    patience = milliseconds(client.settings.outage_timeout)
    for _ in range(_CALLS):
        failed, asked_at = list(islice(creator.failed_calls, _WITHDRAWALS)), time.monotonic()
        tasks, redis_time, is_behind = await client.run(
            "lifecycle/sweep", upkeep=True, patience=patience, refused=failed
        )
        creator.set_clock(redis_time, asked_at)
        for call in failed:
            with suppress(ValueError):  # a flood of newer ones has pushed it out
                creator.failed_calls.remove(call)
        if tasks or not is_behind:
            break
    return Task.each(tasks)
