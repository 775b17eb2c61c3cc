"""Finds a returning reader's place in a log, at a cost that doesn't grow with the reply."""

import asyncio
import time

from tokenwire.bus import keys
from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.log.entries import Entry, crc_with, stamped_crc
from tokenwire.errors import TokenwireError

# After a failover, a reader may be back before the worker has written the lost events again.
_RESTORE_SECONDS = 3.0
_POLL_INTERVAL = 0.25


async def find_place(bus: GatewayBus, address: str, after: int, crc: int | None) -> Entry | None:
    """The entry with seq `after`, if the text up to it has this `crc`. Else `stream_lost`."""
    if after < 0 and not crc:
        return None
    last = await _last_two(bus, address, after) if after >= 0 else []
    if not last or (crc is not None and crc != await _crc_at(bus, address, last)):
        id = keys.id_of(address)
        message = f"the log of {id} doesn't hold what you received up to seq {after}"
        raise TokenwireError("stream_lost", message)
    return last[-1]


async def _last_two(bus: GatewayBus, address: str, seq: int) -> list[Entry]:
    """The entry at `seq`, with the one before it. Empty if there is none."""
    deadline, is_final = time.monotonic() + _RESTORE_SECONDS, False
    while True:
        entries = await bus.page(address, max(seq - 1, 0), seq)
        if entries and entries[-1].seq == seq:
            return entries
        if is_final:
            return []
        state = (await bus.record(address, "state")).get("state", "done")
        is_final = state == "done" or time.monotonic() > deadline
        if not is_final:
            await asyncio.sleep(_POLL_INTERVAL)


async def _crc_at(bus: GatewayBus, address: str, last: list[Entry]) -> int:
    if (crc := stamped_crc(last[-1])) is not None:
        return crc
    if (crc := stamped_crc(last[0])) is not None:
        return crc_with(last[-1].event, crc)
    # No worker has written to it, or one of release 1225521 has.
    crc, seq, end = 0, 0, last[-1].seq
    while seq <= end and (page := await bus.page(address, seq, end)):
        for entry in page:
            crc = crc_with(entry.event, crc)
        seq = page[-1].seq + 1
    return crc
