"""Exports the spans that no worker can: of a lost attempt, and of a wait that no claim ended."""

import asyncio
import json

from tokenwire.bus.failures import Outage, carrying_on
from tokenwire.bus.ledger import Ledger
from tokenwire.spans import Turn, write_spans

_POLL_INTERVAL = 0.5
_BATCH = 100


async def export_forever(ledger: Ledger) -> None:
    outage = Outage("taking spans")
    while True:
        taken = []
        with carrying_on("taking spans"), outage:
            taken = await ledger.take_spans(_BATCH)
        for owed in taken:
            with carrying_on("writing a span"):
                outcome = owed.get("outcome")
                attributes = json.loads(owed["attributes"]) | {"tokenwire.outcome": outcome}
                error = "worker_lost" if outcome == "lost" else None
                write_spans(Turn(**owed["turn"]), attributes, error)
        if len(taken) < _BATCH:
            await asyncio.sleep(_POLL_INTERVAL)
