"""Lists an owner's generations."""

from typing import NamedTuple

from tokenwire.bus import keys
from tokenwire.bus.server.clients import AsyncClient

PLACE_PATTERN = r"^\d{16}-[A-Za-z0-9_-]{1,64}$"


class Listed(NamedTuple):
    id: str
    state: str
    place: str  # in its owner's lists


class Page(NamedTuple):
    items: list[Listed]  # newest first
    next: str | None  # the place to go on after, if there are more


async def listed(
    client: AsyncClient,
    owner: str,
    chat: str | None,
    state: str | None,
    limit: int,
    after: str | None,
) -> Page:
    items: list[Listed] = []
    while True:
        rows, after = await client.run(
            "accounts/list",
            owner=keys.address(owner, ""),
            chat=chat or False,
            state=state or False,
            after=after or False,
            limit=limit + 1 - len(items),  # one more, to know whether this page is the last
        )
        items += [Listed(*row) for row in rows]
        if len(items) > limit:
            return Page(items[:limit], items[limit - 1].place)
        if after is None:
            return Page(items, None)
