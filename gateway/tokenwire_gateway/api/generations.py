"""/v1/generations: the protocol over plain HTTP, for generations of whichever dialect."""

import json
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from tokenwire import limits
from tokenwire.bus.accounts.lists import PLACE_PATTERN
from tokenwire.deltas import Parts
from tokenwire.errors import TokenwireError
from tokenwire.protocol import Generate, State, Usage
from tokenwire.request import ChatId, Lenient, ToolCall
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.api.answer import Answer, Followed
from tokenwire_gateway.api.call import CallDep
from tokenwire_gateway.api.event_stream import EventId, EventStream, come_back_later
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.web.bodies import json_response, request_body
from tokenwire_gateway.web.dependencies import CallerDep, GenerationsDep, only_parameters

router = APIRouter(prefix="/v1/generations")

_LIST_PARAMETERS = only_parameters("chat", "state", "limit", "after", "subject")


class Timings(BaseModel):
    """Milliseconds from acceptance, or null for what has not happened."""

    queue_ms: int | None = None
    first_token_ms: int | None = None
    total_ms: int | None = None


class Generation(BaseModel):
    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    id: str
    model: str
    state: State
    worker: str | None = None
    chat: str | None
    metadata: dict[str, Any] | None
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    usage: Usage = Usage(prompt_tokens=0, cached_tokens=0, completion_tokens=0)
    timings: Timings = Timings()
    finish_reason: str | None = None
    error: dict[str, Any] | None = None


class GenerationList(BaseModel):
    data: list[Generation]
    has_more: bool
    next: str | None = Field(description="The `after` of the next page")


class Stopped(BaseModel):
    id: str
    state: str


class Deleted(BaseModel):
    id: str
    deleted: Literal[True] = True


class _Start(Generate):
    """The fields of the `generate` frame."""

    type: Literal["generate"] = Field("generate", exclude=True)


@router.post("", openapi_extra=request_body(Generate))
async def start_generation(call: CallDep) -> Generation:
    """Start one. Unless it runs in the `background`, it pauses while nobody watches it."""
    command = await call.read(_Start)
    id = command.id or call.name("")
    accepted = await call.start(id, [command], "run" if command.background else "pause")
    if not accepted:
        return await _describe(call.generations, call.caller, id)
    # It isn't read back: if that failed, the call would be refused while its generation ran.
    return Generation(
        id=id, model=accepted.model, state="queued", chat=command.chat, metadata=command.metadata
    )


@router.get("", response_model=GenerationList, dependencies=[Depends(_LIST_PARAMETERS)])
async def list_generations(
    generations: GenerationsDep,
    caller: CallerDep,
    chat: Annotated[ChatId | None, Query()] = None,
    state: State | None = None,
    limit: Annotated[int, Query(ge=1, le=limits.PAGE)] = 20,
    after: Annotated[str | None, Query(pattern=PLACE_PATTERN)] = None,
) -> Response:
    """The caller's generations, newest first."""
    page, data = await generations.list(caller, chat, state, limit, after), []
    for item in page.items:
        try:
            data.append(await _describe(generations, caller, item.id, listed=True))
        except TokenwireError as error:
            if error.code != "not_found":  # it has just expired
                raise
    return await json_response({"data": data, "has_more": bool(page.next), "next": page.next})


@router.get("/{id}")
async def read_generation(id: str, generations: GenerationsDep, caller: CallerDep) -> Generation:
    """A generation as it stands. Reading it is not watching it."""
    return await _describe(generations, caller, id)


@router.get("/{id}/events", responses={204: {"description": "The reader has seen the end"}})
async def watch_generation(
    id: str,
    generations: GenerationsDep,
    caller: CallerDep,
    last_event_id: Annotated[str, Header()] = "",
    accept: Annotated[str, Header(include_in_schema=False)] = "",
) -> Response:
    """The protocol's events as SSE, from the start or after `Last-Event-ID`."""
    place = EventId.parse(last_event_id) if last_event_id else EventId()
    try:
        _, after = await generations.attach(caller, id, place.seq, place.crc)
    except TokenwireError as error:
        if error.retry_after and accept == "text/event-stream":
            return come_back_later(error)
        raise
    if after and after.event.type == "done":
        return Response(status_code=204)
    return Answer(generations, Followed(caller, id, after=after), EventStream(place.crc))


@router.post("/{id}/stop")
async def stop_generation(id: str, call: CallDep) -> Stopped:
    """Stop for good. A state of `running` means that its worker ends it within a token."""
    await call.read(Lenient, optional=True)
    return Stopped(id=id, state=await call.generations.stop(call.caller, id))


@router.post("/{id}/end_thinking")
async def end_thinking(id: str, call: CallDep) -> Stopped:
    """Have it answer now. A reply that isn't thinking is unchanged."""
    await call.read(Lenient, optional=True)
    return Stopped(id=id, state=await call.generations.end_thinking(call.caller, id))


@router.delete("/{id}")
async def delete_generation(id: str, call: CallDep) -> Deleted:
    """Stop it, and erase its prompt and its reply."""
    await call.read(Lenient, optional=True)
    await call.generations.delete(call.caller, id)
    return Deleted(id=id)


async def _describe(
    generations: Generations, caller: Caller, id: str, listed: bool = False
) -> Generation:
    record, parts, done = await generations.reply(caller, id, "created", "claimed", "first_token")
    if listed and "unstored" in record:  # it is there so that it can be found and stopped
        parts = Parts()
    so_far = {
        timing: int(record[moment]) - int(record["created"])
        for timing, moment in (("queue_ms", "claimed"), ("first_token_ms", "first_token"))
        if moment in record
    }
    as_recorded = ("model", "state", "worker", "chat", "finish_reason")
    return Generation(
        id=id,
        **{name: record.get(name) for name in as_recorded},
        metadata=json.loads(record.get("metadata", "null")),
        text=parts.text,
        reasoning=parts.reasoning,
        tool_calls=parts.tool_calls,
        usage={name: int(record.get(name, 0)) for name in Usage.__annotations__},
        timings=done["timings"] if done else so_far,
        error=done.get("error") if done else None,
    )
