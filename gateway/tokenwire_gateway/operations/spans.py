"""Exports the spans that no worker can: of a lost attempt, and of a wait that no claim ended."""

import asyncio
import json

from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.server.failures import Outage, carrying_on
from tokenwire.spans import Turn, write_spans

_POLL_INTERVAL = 0.5
_BATCH = 100


async def export_forever(bus: GatewayBus) -> None:
    outage = Outage("taking spans")
    while True:
        taken = []
        with carrying_on("taking spans"), outage:
            taken = await bus.take_spans(_BATCH)
        for text in taken:
            with carrying_on("writing a span"):
                spans = json.loads(text)
                outcome = spans.get("outcome")
                attributes = json.loads(spans["attributes"]) | {"tokenwire.outcome": outcome}
                error = "worker_lost" if outcome == "lost" else None
                write_spans(Turn(**spans["turn"]), attributes, error)
        if len(taken) < _BATCH:
            await asyncio.sleep(_POLL_INTERVAL)
