"""An owner's generations as a collection: listed, ended and erased."""

from typing import NamedTuple

from pydantic_core import to_json

from tokenwire.bus import keys
from tokenwire.bus.gateway import GatewayBus
from tokenwire.errors import TokenwireError

PLACE_PATTERN = r"^\d{16}-[A-Za-z0-9_-]{1,64}$"


class Listed(NamedTuple):
    id: str
    state: str
    place: str  # in its owner's lists


class Page(NamedTuple):
    items: list[Listed]  # newest first
    next: str | None  # the place to go on after, if there are more


class History:
    """Lists generations, and ends or erases them without their workers."""

    def __init__(self, bus: GatewayBus) -> None:
        self._bus = bus

    async def page(
        self, owner: str, chat: str | None, state: str | None, limit: int, after: str | None
    ) -> Page:
        items: list[Listed] = []
        while True:
            rows, after = await self._bus.run(
                "list",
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

    async def fail(self, address: str, error: TokenwireError) -> None:
        failure = to_json({"code": error.code, "message": error.message}).decode()
        await self._bus.run("end", address=address, error=failure, erase=False)

    async def erase(self, address: str) -> bool:
        """Stop a generation or a group, and remove it. False if there is none."""
        return bool(await self._bus.run("end", address=address, error=False, erase=True))
