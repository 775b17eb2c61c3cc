"""Lends gateways the webhooks that are pending, and records how each try went."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tokenwire.bus import keys
from tokenwire.bus.server.clients import AsyncClient


class PendingWebhook(NamedTuple):
    key: str
    name: str  # the same on every try
    about: str  # JSON: see `queue_webhooks` in lib/webhooks.lua
    failures: int


async def take_webhooks(
    client: AsyncClient, sending: Mapping[str, Collection[str]], most: int
) -> list[PendingWebhook]:
    """Renew what each key is `sending`, and take what is due, up to `most` at once for each."""
    asked = [
        {"key": key, "tag": keys.tag(key), "sending": list(names), "room": most - len(names)}
        for key, names in sending.items()
    ]
    taken = await client.run("accounts/take_webhooks", keys=asked)
    return [PendingWebhook(*row) for row in taken]


async def settle_webhook(
    client: AsyncClient, hook: PendingWebhook, delivered: bool, wait: float
) -> str | None:
    """`delivered`, `failed` if it will be tried again, or `dropped`. None if it is gone."""
    tried: dict[str, Any] = {
        "key": hook.key,
        "name": hook.name,
        "delivered": delivered,
        "wait": round(wait * 1000),
    }
    outcome: str | None = await client.run("accounts/settle_webhook", **tried)
    return outcome
