"""Hands a gateway the spans that no worker can export."""

from tokenwire.bus import keys
from tokenwire.bus.server.clients import AsyncClient
from tokenwire.bus.server.failures import answer


async def take_spans(client: AsyncClient, count: int) -> list[str]:
    """What `queue_spans` in lib/spans.lua has listed, as JSON."""
    return list(await answer(client.redis.lpop(keys.SPANS, count)) or ())
