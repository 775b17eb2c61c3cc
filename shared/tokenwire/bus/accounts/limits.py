"""The limits on new work, as lib/limits.lua takes them, and the words for its refusals.

A limit holds in a *scope*: the settings' for each owner, and the keys file's for a key or a user.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

from tokenwire.bus import keys
from tokenwire.bus.accounts.account import MEGABYTE, Account, Limits
from tokenwire.bus.server.clients import AsyncClient
from tokenwire.errors import TokenwireError, TooManyOpen, invalid
from tokenwire.settings import GatewaySettings

_BYTES_RETRY_SECONDS = 10


def _scopes(settings: GatewaySettings, account: Account) -> dict[str, Limits | None]:
    """By how the names of their refusals begin."""
    own = Limits.model_construct(
        max_open=settings.max_open_per_owner, requests_per_minute=settings.requests_per_minute
    )
    return {"": own, "key_": account.key_limits, "user_": account.user_limits}


def arguments(settings: GatewaySettings, account: Account, address: str) -> dict[str, Any]:
    """Each limit, less what other cells hold."""
    scopes = []
    for name, limits in _scopes(settings, account).items():
        scope = limits.model_dump(exclude_none=True) if limits else {}  # JSON's null is true in Lua
        if account.elsewhere is not None:
            held = account.held_elsewhere(name)
            used = {"max_open": held.open, "tokens_per_day": held.spent}
            scope = {limit: scope[limit] - used[limit] for limit in used if limit in scope}
        if scope:
            tag = (keys.tenant_of if name == "key_" else keys.owner_of)(address)
            scopes.append(scope | {"name": name, "tag": tag})
    return {"queue": settings.max_queue, "scopes": scopes}


async def charge_rate(
    client: AsyncClient, account: Account, address: str, model: str, count: int
) -> None:
    """For jobs that another cell may create. A negative `count` gives them back."""
    within = arguments(client.settings, account, address)
    if refused := await client.run("accounts/charge", limits=within, model=model, count=count):
        raise refusal(client.settings, account, refused[0], refused[1], count)


def refusal(
    settings: GatewaySettings,
    account: Account,
    name: str,
    number: int,
    count: int = 1,
    size: int = 0,
) -> TokenwireError:
    """For a script's refusal, such as `key_rate`, of `count` jobs of `size` bytes."""
    kind = name.rpartition("_")[2]
    scope = name.removesuffix(kind)
    limits = _scopes(settings, account)[scope] or Limits()
    who = {"": "this caller", "key_": "this key", "user_": "this user"}[scope]
    setting, most = {
        "queue": ("max_queue", settings.max_queue),
        "open": ("max_open" if scope else "max_open_per_owner", limits.max_open),
        "rate": ("requests_per_minute", limits.requests_per_minute),
    }.get(kind, ("", None))
    if most and count > most:  # no wait would help
        return invalid(f"n: {count} generations at once are more than {setting} ({most})", "n")
    wait, elsewhere = number / 1000, account.held_elsewhere(scope)
    match kind:
        case "queue":
            message = f"the model's queue is full: {number} wait, and the limit is {most}"
            return TokenwireError("overloaded", message, retry_after=1)
        case "open":
            number += elsewhere.open
            return TooManyOpen(f"{who} has {number} generations open, and the limit is {most}")
        case "rate":
            message = f"{who} is over its limit of {most} requests a minute"
        case "budget":
            midnight = (datetime.now(UTC) + timedelta(seconds=wait, hours=12)).date()
            budget = f"{limits.tokens_per_day} tokens a day"
            message = f"{who} has used its {budget}; it resets at {midnight}T00:00:00Z"
        case _:
            wait, cause = _BYTES_RETRY_SECONDS, "Redis is filling up, and that is over its share"
            if kind == "stored":
                cause, number = f"its stored_mb is {limits.stored_mb:g}", number + elsewhere.stored
            held, asked = number / MEGABYTE, size / MEGABYTE
            message = (
                f"{who} holds {held:.1f} MB in Redis and asks for {asked:.1f} more, but {cause}: "
                "delete generations, or wait until they expire"
            )
    return TokenwireError("rate_limited", message, retry_after=wait)
