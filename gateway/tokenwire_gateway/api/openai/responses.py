"""The Responses API: create, retrieve, resume and cancel."""

import asyncio
import json
import secrets
from contextlib import suppress

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from tokenwire.bus.messages import Unwatched
from tokenwire.errors import TokenwireError, invalid
from tokenwire.parts import Parts
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.api.answer import Answer, Event
from tokenwire_gateway.api.openai import shapes
from tokenwire_gateway.api.openai.response_events import ResponseEvents
from tokenwire_gateway.api.openai.response_request import ResponseRequest
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.web.bodies import read_body, request_body
from tokenwire_gateway.web.dependencies import CallerDep, GenerationsDep

router = APIRouter(prefix="/v1/responses")

_RESPONSES = shapes.responses(shapes.Response, shapes.ResponseEvent)
_CANCEL_WAIT = 2.0
_METADATA_FIELD = "note"  # of the record


@router.post("", openapi_extra=request_body(ResponseRequest), responses=_RESPONSES)
async def create_response(
    http: Request, generations: GenerationsDep, caller: CallerDep
) -> Response:
    """Answer an input. With `background`, it runs on when the connection ends."""
    call = await read_body(http, ResponseRequest)
    if call.background and not call.store:
        raise invalid("store: must be true for a background response", "store")
    previous = call.previous_response_id
    history = await _conversation(generations, caller, previous) if previous else []
    if not call.input and not history:
        raise invalid("input: required", "input")
    id, description = f"resp_{secrets.token_hex(16)}", call.description()
    request = call.chat_request(history)
    unwatched: Unwatched = "run" if call.background else "stop"
    await generations.start(caller, id, [request], unwatched, metadata=json.dumps(description))
    events = ResponseEvents(id, description, call.stream)
    if not call.background:
        return Answer(generations, caller, id, events)
    if call.stream:  # its id is wanted at once, to resume and to cancel by
        return Answer(generations, caller, id, events, await_start=(), stop_on_exit=False)
    _, log = await generations.read(caller, id)
    events.add(0, json.loads(log[0].event))
    return JSONResponse(events.snapshot())


@router.get("/{id}", responses=_RESPONSES)
async def retrieve_response(
    id: str,
    generations: GenerationsDep,
    caller: CallerDep,
    stream: bool = False,
    starting_after: int = -1,
) -> Response:
    """A response as it stands or, with `stream`, its events after `starting_after`."""
    description, log, _ = await _stored(generations, caller, id)
    if stream:
        events = ResponseEvents(id, description, streamed=True, after=starting_after)
        return Answer(generations, caller, id, events, await_start=(), stop_on_exit=False)
    return JSONResponse(_snapshot(id, description, log))


@router.post("/{id}/cancel", responses=shapes.responses(shapes.Response))
async def cancel_response(id: str, generations: GenerationsDep, caller: CallerDep) -> Response:
    """Stop a response. One that has ended stays as it is."""
    await _stored(generations, caller, id)
    await generations.stop(caller, id)
    with suppress(TimeoutError), generations.view(caller, id) as viewer:
        async with asyncio.timeout(_CANCEL_WAIT):
            while not viewer.finished:
                await viewer.read()
    description, log, _ = await _stored(generations, caller, id)
    pending = {"status": "cancelled"} if log[-1]["type"] != "done" else {}
    return JSONResponse(_snapshot(id, description, log) | pending)


async def _stored(
    generations: Generations, caller: Caller, id: str, *fields: str
) -> tuple[Event, list[Event], dict[str, str]]:
    record, log = await generations.read(caller, id, _METADATA_FIELD, *fields)
    description = json.loads(record.get(_METADATA_FIELD, "{}"))
    if not description.get("store"):
        raise TokenwireError("not_found", f"{id} is no stored response")
    return description, [json.loads(entry.event) for entry in log], record


def _snapshot(id: str, description: Event, log: list[Event]) -> Event:
    events = ResponseEvents(id, description, streamed=False)
    for event in log:
        events.add(0, event)
    return events.snapshot()


async def _conversation(generations: Generations, caller: Caller, id: str) -> list[Event]:
    """All that led to a response, and the response. Instructions don't carry over."""
    description, log, record = await _stored(generations, caller, id, "request")
    if log[-1]["type"] != "done":
        raise invalid(f"previous_response_id: {id} has not ended", "previous_response_id")
    reply = Parts()
    for event in log:
        reply.add(event)
    messages = json.loads(record["request"])["messages"]
    if description["instructions"]:
        messages = messages[1:]  # they became the first message
    return [*messages, reply.message()]
