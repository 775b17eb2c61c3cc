"""/v1/admin/generations: every key's open generations, for an operator to see and to stop."""

import base64
from functools import partial
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel, ConfigDict, model_validator

from tokenwire.bus import keys
from tokenwire.bus.accounts.unfinished import STATES, Filter
from tokenwire.errors import invalid
from tokenwire.listening import is_loopback
from tokenwire_gateway.access.caller import bearer
from tokenwire_gateway.access.policy import forbidden
from tokenwire_gateway.streams.cells import merging
from tokenwire_gateway.streams.cells.cell import Cell
from tokenwire_gateway.web.bodies import read_fields, request_body, validate_body
from tokenwire_gateway.web.dependencies import GenerationsDep, only_parameters

_PAGE = 200
_PASSES = 3  # a generation that changes its state during one may be met only by the next


async def _require_operator(request: Request) -> None:
    authenticator = request.app.state.authenticator
    caller = authenticator.identify(bearer(request.headers))
    if authenticator.requires_keys:
        if caller.expires_at or not caller.api_key.policy.operator:
            raise forbidden("this route needs a key with `operator = true` in the keys file")
    elif not (request.client and is_loopback(request.client.host)) or any(
        name in request.headers for name in ("forwarded", "x-forwarded-for", "x-real-ip")
    ):
        raise forbidden("with no keys set, this route is open on loopback alone")


router = APIRouter(prefix="/v1/admin/generations", dependencies=[Depends(_require_operator)])


class OpenGeneration(BaseModel):
    id: str
    key: str
    subject: str | None
    model: str
    state: str
    worker: str | None
    age_ms: int
    completion_tokens: int


class OpenGenerations(BaseModel):
    data: list[OpenGeneration]
    has_more: bool
    next: str | None  # the `after` of the next page


class Selection(BaseModel):
    """A generation must match all that is given."""

    model_config = ConfigDict(strict=True, extra="forbid")

    key: str | None = None
    subject: str | None = None
    id: str | None = None
    model: str | None = None

    @model_validator(mode="after")
    def _is_narrow_enough(self) -> Self:
        if self.key is None and (self.subject is not None or self.id is not None):
            raise ValueError("key: required with subject or id, which are unique only within one")
        if self.key is None and self.model is None:
            raise ValueError("give key or model")
        return self


class StoppedGenerations(BaseModel):
    stopped: int


_PARAMETERS = only_parameters("key", "subject", "model", "state", "limit", "after")


@router.get("", dependencies=[Depends(_PARAMETERS)])
async def list_open_generations(
    generations: GenerationsDep,
    key: str | None = None,
    subject: str | None = None,
    model: str | None = None,
    state: Literal["running", "queued", "paused"] | None = None,
    limit: Annotated[int, Query(ge=1, le=_PAGE)] = 100,
    after: Annotated[str | None, Query(max_length=256)] = None,
) -> OpenGenerations:
    """Those that run come first. With a filter, a page that has a `next` may be short or empty."""
    among = Filter(key, subject, await generations.pool.served_name(model))
    states = (state,) if state else STATES
    try:
        after = after and base64.urlsafe_b64decode(after).decode("ascii")
    except ValueError:
        raise invalid("after: must be the `next` of an earlier page", "after") from None
    found, after = await merging.unfinished(generations.cells, among, states, limit, after)
    data = [OpenGeneration(id=keys.id_of(each.address), **each._asdict()) for each in found]
    cursor = after and base64.urlsafe_b64encode(after.encode()).decode()
    return OpenGenerations(data=data, has_more=bool(after), next=cursor)


@router.post("/stop", openapi_extra=request_body(Selection))
async def stop_open_generations(
    request: Request, generations: GenerationsDep
) -> StoppedGenerations:
    """Stop every open generation that matches, as its owner could."""
    selection = await validate_body(Selection, await read_fields(request))
    selection.model = await generations.pool.served_name(selection.model)
    stop_in = partial(_stop_all, Filter(**selection.model_dump()))
    return StoppedGenerations(stopped=sum(await generations.cells.each(stop_in)))


async def _stop_all(among: Filter, cell: Cell) -> int:
    stopped: set[str] = set()
    for _ in range(_PASSES):
        before, after = len(stopped), None
        while True:
            # Those that wait go first, or they would take the slots that come free.
            found, after = await cell.bus.unfinished(among, STATES[::-1], _PAGE, after)
            for address in (each.address for each in found if each.address not in stopped):
                await cell.stops.stop(address)
                stopped.add(address)
            if not after:
                break
        if len(stopped) == before:
            break
    return len(stopped)
