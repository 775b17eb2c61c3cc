"""/v1/ui/chat: send a turn, resume the latest reply of a chat, or stop it."""

import asyncio
from contextlib import suppress
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Path, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from tokenwire import limits
from tokenwire.errors import TokenwireError, TooManyOpen
from tokenwire.protocol import Generate
from tokenwire.request import ChatId, Lenient, Message
from tokenwire_gateway.api.call import CallDep, HttpCall
from tokenwire_gateway.api.ui_chat.chunks import UiMessageStream
from tokenwire_gateway.api.ui_chat.messages import Part, UiMessage
from tokenwire_gateway.streams.generations import ROUTE_DATA, RouteOptions
from tokenwire_gateway.web.bodies import request_body, validate_body

_RECENT = 20  # how many of a chat's generations a stop looks at
_MAKE_ROOM_SECONDS = 2
_WITHOUT_A_CHUNK = ("logprobs", "top_logprobs", "echo", "drafts")

router = APIRouter(prefix="/v1/ui/chat")

ChatInPath = Annotated[ChatId, Path()]


class UiChatTurn(Lenient):
    """What useChat posts. Any other field is an option of `generate`."""

    model_config = ConfigDict(extra="allow")

    id: ChatId
    messages: list[UiMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    messageId: str | None = None

    @model_validator(mode="after")
    def _options_can_be_honoured(self) -> Self:
        options = self.model_extra or {}
        if options.get("chat", self.id) != self.id:
            raise ValueError("chat: the chat is named by id")
        for name in _WITHOUT_A_CHUNK:
            if options.get(name):
                raise ValueError(f"{name}: useChat's stream has no place for its result")
        return self

    def chat_messages(self) -> list[Message]:
        continues = (self.model_extra or {}).get("continue_final_message")
        continued = len(self.messages) - 1 if continues else None
        return [
            each
            for number, message in enumerate(self.messages)
            for each in message.chat_messages(number, goes_on=number == continued)
        ]


class UiChatStop(Lenient):
    model_config = ConfigDict(extra="forbid")

    messageId: str | None = Field(None, description="The reply, or the message that it answers")


class UiChatStopped(BaseModel):
    id: str
    state: str


class _RouteData(BaseModel):
    """A generation's place in the page's conversation, kept in its record."""

    ui_message_id: str
    answers: str | None = None
    earlier: list[Part] = []


@router.post("", openapi_extra=request_body(UiChatTurn))
async def send_turn(call: CallDep) -> Response:
    """Answer the last message, and stop the chat's reply before. To hang up only pauses."""
    turn = await call.read(UiChatTurn)
    options = turn.model_extra or {}
    messages = turn.chat_messages()
    request = await validate_body(Generate, options | {"messages": messages, "chat": turn.id})
    id, last = call.name("ui_"), turn.messages[-1]
    if last.role == "assistant" and last.id and turn.trigger == "submit-message":
        data = _RouteData(ui_message_id=last.id, earlier=last.parts)  # a tool loop's next step
    else:
        data = _RouteData(ui_message_id=id, answers=last.id)
    await _replace_reply(call, turn.id, id, request, data)
    return call.answer(id, UiMessageStream(data.ui_message_id))


@router.get("/{chat:path}/stream", responses={204: {"description": "The chat has no reply"}})
async def resume_reply(chat: ChatInPath, call: CallDep) -> Response:
    """The chat's latest reply from its start, even one that has ended: the page may lack it."""
    latest = (await call.generations.list(call.caller, chat, limit=1, needs="latest")).items
    if not latest:
        return Response(status_code=204)
    id = latest[0].id
    data = await _route_data(call, id)
    await call.generations.attach(call.caller, id)
    stream = UiMessageStream(data.ui_message_id, data.earlier)
    return call.answer(id, stream, await_start=())


@router.post("/{chat:path}/stop", openapi_extra=request_body(UiChatStop))
async def stop_reply(chat: ChatInPath, call: CallDep) -> UiChatStopped:
    """Stop the chat's latest reply for good, or that of `messageId` and no newer one."""
    wanted = (await call.read(UiChatStop, optional=True)).messageId
    recent = await call.generations.list(call.caller, chat, limit=_RECENT, needs="latest")
    for item in recent.items:
        data = await _route_data(call, item.id)
        if wanted is None or wanted in (data.ui_message_id, data.answers):
            state = await call.generations.stop(call.caller, item.id)
            return UiChatStopped(id=item.id, state=state)
    which = "" if wanted is None else f" with the messageId {wanted[:80]!r}"
    raise TokenwireError("not_found", f"the chat has no reply{which}, or it has expired")


async def _replace_reply(
    call: HttpCall, chat: str, id: str, request: Generate, data: _RouteData
) -> None:
    """The new reply starts first, so that a refused turn costs the one before nothing."""
    unwatched: Literal["run", "pause"] = "run" if request.background else "pause"
    stored = RouteOptions(data.model_dump_json(exclude_defaults=True))
    try:
        await call.start(id, [request], unwatched, stored)
    except TooManyOpen:
        # The reply before may be what fills the caller's quota. A stop lifts no other limit.
        if not (stopped := await _stop_before(call, chat, id)):
            raise
        with suppress(TimeoutError), call.generations.view(call.caller, stopped[0]) as viewer:
            async with asyncio.timeout(_MAKE_ROOM_SECONDS):
                async for _ in viewer:
                    pass
        await call.start(id, [request], unwatched, stored)
    else:
        await _stop_before(call, chat, id)


async def _stop_before(call: HttpCall, chat: str, id: str) -> list[str]:
    """Stop the chat's unfinished generations that are older than `id`, and name them."""
    items = (await call.generations.list(call.caller, chat, limit=_RECENT, needs="any")).items
    start = next((index + 1 for index, item in enumerate(items) if item.id == id), 0)
    unfinished = [item.id for item in items[start:] if item.state != "done"]
    for each in unfinished:
        await call.generations.stop(call.caller, each)
    return unfinished


async def _route_data(call: HttpCall, id: str) -> _RouteData:
    record = await call.generations.record(call.caller, id, ROUTE_DATA)
    try:
        return _RouteData.model_validate_json(record.get(ROUTE_DATA, ""))
    except ValidationError:  # another route started it, and its id serves for the message's
        return _RouteData(ui_message_id=id)
