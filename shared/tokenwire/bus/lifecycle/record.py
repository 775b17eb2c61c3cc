"""Reads a generation's record. docs/bus.md lists its fields."""

from tokenwire.bus.server.clients import AsyncClient


async def record(client: AsyncClient, address: str, *fields: str) -> dict[str, str]:
    """Those of `fields` that the record has."""
    values = await client.run("lifecycle/record", address=address, fields=fields)
    if values is None:
        async with client.turn_of(address):
            values = await client.run("lifecycle/record", address=address, fields=fields, large=1)
    return {name: value for name, value in zip(fields, values, strict=True) if value}
