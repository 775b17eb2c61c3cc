"""Reads a generation's record. docs/bus.md lists its fields."""

from typing import NamedTuple

from tokenwire.bus import keys
from tokenwire.bus.accounts.account import Held
from tokenwire.bus.server.clients import AsyncClient
from tokenwire.bus.server.failures import answer


class Copy(NamedTuple):
    """A generation in one cell. Of two with one address, the greater is the retry, and counts."""

    unchecked: int  # see Account
    created: int
    call: str  # the address of its group, or its own


async def record(client: AsyncClient, address: str, *fields: str) -> dict[str, str]:
    """Those of `fields` that the record has."""
    values = await client.run("lifecycle/record", address=address, fields=fields)
    if values is None:
        async with client.turn_of(address):
            values = await client.run("lifecycle/record", address=address, fields=fields, large=1)
    return {name: value for name, value in zip(fields, values, strict=True) if value}


async def survey(
    client: AsyncClient, address: str, needs_held: bool
) -> tuple[Copy | None, dict[str, Held]]:
    """The generation or group, if it is here, and what its "key" and its "user" hold here."""
    # Most cells don't have it, and can say so for less than a script costs.
    names = (keys.RECORD + address, keys.GROUP + address)
    if not needs_held and not await answer(client.redis.exists(*names)):
        return None, {}
    copy, key, user = await client.run("lifecycle/survey", address=address)
    return copy and Copy(*copy), {"key": Held(*key), "user": Held(*user)}
