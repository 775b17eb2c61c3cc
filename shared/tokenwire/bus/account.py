"""On whose behalf a generation runs, and within what limits. lua/lib/accounts.lua reads it."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

from tokenwire.errors import TokenwireError, TooManyOpen, invalid
from tokenwire.request import Priority

_MB = 10**6
_BYTES_RETRY_SECONDS = 10

Limit = Annotated[int, Field(ge=1, lt=2**53)]


class Limits(BaseModel):
    """What a key with all its end users, or one end user, may use. None is no limit."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    requests_per_minute: Limit | None = None
    tokens_per_day: Limit | None = None
    max_open: Limit | None = None
    stored_mb: float | None = Field(None, ge=0.01, le=10**9)


@dataclass(frozen=True)
class Account:
    """What the scripts need to know of a caller."""

    key: str = ""  # its name
    subject: str | None = None
    weight: float = 1
    max_priority: Priority | None = None
    key_limits: Limits | None = None
    user_limits: Limits | None = None
    usage_days: int | None = None  # how long usage is kept; None if this call uses nothing
    webhook: str | None = None  # JSON that the webhook repeats; None if none is owed
    webhook_ms: int | None = None  # how long it is tried
    request_id: str | None = None
    traceparent: str | None = None
    traced: str | None = None  # the request's attributes for a span, as JSON

    def arguments(self) -> dict[str, Any]:
        """As `args.account`. What is None is left out, since JSON's null is true in Lua."""
        present = {name: value for name, value in vars(self).items() if value is not None}
        arguments: dict[str, Any] = to_jsonable_python(present, exclude_none=True)
        for name, limits in {"key_bytes": self.key_limits, "user_bytes": self.user_limits}.items():
            if limits and limits.stored_mb:
                arguments[name] = round(limits.stored_mb * _MB)
        return arguments

    def refusal(self, limit: str, number: int, count: int, size: int) -> TokenwireError:
        """The error for a script's refusal of `count` generations of `size` bytes."""
        scope, _, kind = limit.partition("_")
        limits = self.key_limits if scope == "key" else self.user_limits
        who = "this key" if scope == "key" else "this user"
        if kind in ("stored", "memory"):
            cause = "Redis is filling up, and that is over its share"
            if limits and kind == "stored":
                cause = f"its stored_mb is {limits.stored_mb:g}"
            message = (
                f"{who} holds {number / _MB:.1f} MB in Redis and asks for {size / _MB:.1f} more, "
                f"but {cause}: delete generations, or wait until they expire"
            )
            return TokenwireError("rate_limited", message, retry_after=_BYTES_RETRY_SECONDS)
        name = {"open": "max_open", "rate": "requests_per_minute", "budget": "tokens_per_day"}[kind]
        most = getattr(limits, name)
        if kind == "budget":
            midnight = (datetime.now(UTC) + timedelta(milliseconds=number, hours=12)).date()
            message = f"{who} has used its {most} tokens a day; it resets at {midnight}T00:00:00Z"
        elif count > most:  # no wait would help
            return invalid(f"n: {count} generations at once are more than {name} ({most})", "n")
        elif kind == "open":
            return TooManyOpen(f"{who} has {number} generations open, and the limit is {most}")
        else:
            message = f"{who} is over its limit of {most} requests a minute"
        return TokenwireError("rate_limited", message, retry_after=number / 1000)
