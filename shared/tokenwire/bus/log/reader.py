"""Reads a log, for a gateway."""

from tokenwire.bus.log.entries import Entry, entries_of
from tokenwire.bus.server.clients import AsyncClient


async def page(
    client: AsyncClient, address: str, first: int, last: int | None = None
) -> list[Entry]:
    """Some of the log, from seq `first`."""
    rows = await client.run(
        "log/page", address=address, first=first, last="+" if last is None else last
    )
    return entries_of(address, ((id, {type: event}) for id, (type, event) in rows))


async def log(client: AsyncClient, address: str, last: int) -> list[Entry]:
    """The log from its start to seq `last`, or as much of that as exists."""
    entries: list[Entry] = []
    while len(entries) <= last and (more := await page(client, address, len(entries), last)):
        if more[0].seq != len(entries):
            break
        entries += more
    return entries
