"""/v1/usage: who used how much, by day."""

import base64
import json
from datetime import UTC, date, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel

from tokenwire.bus.accounts.usage import Place
from tokenwire.errors import invalid
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.streams.cells import merging
from tokenwire_gateway.web.dependencies import CallerDep, GenerationsDep, only_parameters

router = APIRouter()

_PARAMETERS = only_parameters("from", "to", "limit", "after", "subject")


class Row(BaseModel):
    day: date
    key: str
    subject: str | None
    model: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class UsagePage(BaseModel):
    data: list[Row]
    has_more: bool
    next: str | None  # the `after` of the next page


@router.get("/v1/usage", dependencies=[Depends(_PARAMETERS)])
async def usage(
    generations: GenerationsDep,
    caller: CallerDep,
    first: Annotated[str | None, Query(alias="from", description="A day in UTC")] = None,
    last: Annotated[str | None, Query(alias="to", description="Included; today by default")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    after: str | None = None,
) -> UsagePage:
    """Generations that have ended. A key sees its own, a token its subject's, an admin all."""
    caller.check_generation(None)
    today = datetime.now(UTC).date()
    last_day = _day("to", last) if last else today
    first_day = _day("from", first) if first else last_day
    if first_day > last_day:
        raise invalid(f"from: {first_day} is after {last_day}", "from")
    oldest = today - timedelta(generations.settings.usage_days)
    start = max(Place(max(first_day, oldest), ""), _place(after) if after else Place(oldest, ""))
    # Redis's clock decides the day, and may be ahead.
    last_day = min(last_day, today + timedelta(1))
    found = await merging.usage(generations.cells, _whose(caller), start, last_day, limit + 1)
    rows = [
        Row(**dict(zip(Row.model_fields, (place.day, *json.loads(place.row), *sums), strict=True)))
        for place, sums in found[:limit]
    ]
    more = len(found) > limit
    return UsagePage(data=rows, has_more=more, next=_cursor(found[-2][0]) if more else None)


def _whose(caller: Caller) -> list[str]:
    if caller.subject is not None:
        return [caller.key, caller.subject]
    return [] if caller.api_key.policy.admin else [caller.key]


def _day(name: str, text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        message = f"{name}: must be a day such as 2030-01-31, got {text[:40]!r}"
        raise invalid(message, name) from None


def _cursor(place: Place) -> str:
    return base64.urlsafe_b64encode(f"{place.day} {place.row}".encode()).decode()


def _place(cursor: str) -> Place:
    try:
        day, row = base64.urlsafe_b64decode(cursor).decode().split(" ", 1)
        return Place(date.fromisoformat(day), row)
    except ValueError:
        raise invalid("after: must be the `next` of an earlier page", "after") from None
