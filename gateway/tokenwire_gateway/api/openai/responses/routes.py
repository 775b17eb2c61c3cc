"""The Responses API over HTTP: create, count, retrieve, resume, cancel and delete."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header
from fastapi.responses import JSONResponse, Response

from tokenwire.bus.messages import Unwatched
from tokenwire.errors import TokenwireError
from tokenwire.request import Lenient
from tokenwire_gateway.api.call import CallDep, HttpCall
from tokenwire_gateway.api.openai import shapes
from tokenwire_gateway.api.openai.responses.events import ResponseEvents
from tokenwire_gateway.api.openai.responses.history import EarlierResponses, replay
from tokenwire_gateway.api.openai.responses.request import VERSION_HEADER, ResponseRequest
from tokenwire_gateway.api.openai.responses.route_data import PREFIX, ResponseData
from tokenwire_gateway.streams.generations import ROUTE_DATA
from tokenwire_gateway.web.bodies import request_body

router = APIRouter(prefix="/v1/responses")

_RESPONSES = shapes.responses(shapes.Response, shapes.ResponseEvent)
_CANCEL_WAIT = 2.0


@router.post("", openapi_extra=request_body(ResponseRequest), responses=_RESPONSES)
async def create_response(
    http: CallDep, version: Annotated[str | None, Header(alias=VERSION_HEADER)] = None
) -> Response:
    """Answer an input. With `background`, it runs on when the connection ends."""
    call = await http.read(ResponseRequest)
    history = EarlierResponses(http.generations, http.caller)
    request, data, _, options = await history.turn(call, open_responses=version is not None)
    id = http.name(PREFIX)
    unwatched: Unwatched = "run" if call.background else "stop"
    new = await http.start(id, [request], unwatched, options)
    if call.background and not call.stream:
        if not new:
            return JSONResponse(await history.response(id))
        # Redis is not asked again: after a failure it would run under an id that nobody has.
        events = ResponseEvents(id, data)
        events.on_accepted(id, new.model)
        return JSONResponse(events.body)
    if not new and call.store:  # a retry gets the very same object
        data = await _route_data(http, id)
    # A background response's id is wanted at once, to resume and to cancel by.
    await_start = () if call.background else (0,)
    return http.answer(id, ResponseEvents(id, data, call.stream), await_start=await_start)


@router.post(
    "/input_tokens",
    openapi_extra=request_body(ResponseRequest),
    responses=shapes.responses(shapes.InputTokens),
)
async def count_input_tokens(http: CallDep) -> shapes.InputTokens:
    """The `input_tokens` that a response to this call would have."""
    call = await http.read(ResponseRequest)
    turn = await EarlierResponses(http.generations, http.caller).turn(call)
    count = await http.generations.count_tokens(http.caller, turn.request)
    return shapes.InputTokens(input_tokens=count)


@router.get("/{id}", responses=_RESPONSES)
async def retrieve_response(
    id: str, http: CallDep, stream: bool = False, starting_after: int = -1
) -> Response:
    """A response as it stands or, with `stream`, its events after `starting_after`."""
    if stream:
        translator = ResponseEvents(id, await _route_data(http, id), True, starting_after)
        await http.generations.attach(http.caller, id)
        return http.answer(id, translator, await_start=())
    return JSONResponse(await EarlierResponses(http.generations, http.caller).response(id))


@router.post("/{id}/cancel", responses=shapes.responses(shapes.Response))
async def cancel_response(id: str, http: CallDep) -> Response:
    """Stop a response. One that has ended stays as it is."""
    await http.read(Lenient, optional=True)
    generations, caller = http.generations, http.caller
    record, log = await generations.read(caller, id, ROUTE_DATA)
    running = record["state"] != "done"
    events = await replay(id, ResponseData.of(id, record, unstored=running), log)
    if running:
        await generations.stop(caller, id)
        # Its last token is worth a short wait. One that is not stored may be erased meanwhile.
        with (
            suppress(TimeoutError, TokenwireError),
            generations.view(caller, id, log[-1]) as viewer,
        ):
            async with asyncio.timeout(_CANCEL_WAIT):
                async for frames in viewer:
                    await events.take(0, frames)
    pending = {"status": "cancelled"} if events.body["usage"] is None else {}
    return JSONResponse(events.as_it_stands() | pending)


@router.delete("/{id}", responses=shapes.responses(shapes.DeletedResponse))
async def delete_response(id: str, http: CallDep) -> shapes.DeletedResponse:
    """Stop a response, and erase it."""
    await http.read(Lenient, optional=True)
    await _route_data(http, id)
    await http.generations.delete(http.caller, id)
    return shapes.DeletedResponse(id=id)


async def _route_data(http: HttpCall, id: str) -> ResponseData:
    return ResponseData.of(id, await http.generations.record(http.caller, id, ROUTE_DATA))
