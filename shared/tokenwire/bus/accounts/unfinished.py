"""Lists every owner's unfinished jobs, for an operator."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenwire.bus import keys
from tokenwire.bus.server.clients import AsyncClient

STATES = ("running", "queued", "paused")


class Filter(NamedTuple):
    """An `id` may be that of a group."""

    key: str | None = None
    subject: str | None = None
    model: str | None = None
    id: str | None = None


class Unfinished(NamedTuple):
    state: str
    address: str
    key: str
    subject: str | None
    model: str
    worker: str | None
    age_ms: int
    completion_tokens: int


async def unfinished(
    client: AsyncClient, among: Filter, states: Sequence[str], limit: int, after: str | None
) -> tuple[list[Unfinished], str | None]:
    """A page, which may be short or empty, and the `after` of the next if there may be more."""
    prefix = "" if among.key is None else keys.tag(among.key)
    if among.key is not None and among.subject is not None:
        prefix = keys.address(f"{among.key}:{among.subject}", "")
    if after and (state := after.partition(" ")[0]) in states:
        states = states[states.index(state) :]
    filters = {name: value for name, value in among._asdict().items() if value is not None}
    rows, last = await client.run(
        "accounts/unfinished",
        prefix=prefix,
        states=states,
        limit=limit,
        after=after or False,
        **filters,
    )
    return [Unfinished(*entry.split(" "), *rest) for entry, *rest in rows], last
