"""On whose behalf a job runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from tokenwire.request import Priority

MEGABYTE = 10**6


class Limits(BaseModel):
    """What a key with all its end users, or one end user, may use. None is no limit."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    requests_per_minute: int | None = Field(None, ge=1, lt=2**53)
    tokens_per_day: int | None = Field(None, ge=1, lt=2**53)
    max_open: int | None = Field(None, ge=1, lt=2**53)
    stored_mb: float | None = Field(None, ge=0.01, le=10**9)


class Held(NamedTuple):
    """What a key or an owner has that counts towards its limits."""

    open: int = 0
    spent: int = 0  # tokens, today
    stored: int = 0  # bytes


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
    webhook: str | None = None  # JSON that a webhook repeats; None if none is to be sent
    webhook_kinds: str | None = None  # those that announce the end, with spaces between
    webhook_ms: int | None = None  # how long one is tried
    request_id: str | None = None
    traceparent: str | None = None
    traced: str | None = None  # the request's attributes for a span, as JSON
    # What the "key" and the "user" hold in other cells. If given, their rates are counted apart.
    elsewhere: Mapping[str, Held] | None = None
    unchecked: int | None = None  # 1 if a cell that may have had the job's id was down

    def held_elsewhere(self, scope: str) -> Held:
        return (self.elsewhere or {}).get("key" if scope.startswith("key") else "user", Held())

    def record_fields(self) -> dict[str, str | float]:
        fields = dict(vars(self), max_priority=None, elsewhere=None)
        for scope in ("key", "user"):
            if (limits := fields.pop(f"{scope}_limits")) and limits.stored_mb:
                most = round(limits.stored_mb * MEGABYTE)
                fields[f"{scope}_bytes"] = most - self.held_elsewhere(scope).stored
        return {name: value for name, value in fields.items() if value is not None}
