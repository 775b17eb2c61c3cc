"""Earlier responses: reading one, and what a new call that refers to them amounts to."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import TypeAdapter
from pydantic_core import to_json

from tokenwire import limits
from tokenwire.bus.log.entries import Entry
from tokenwire.errors import TokenwireError, invalid
from tokenwire.request import Message, Request
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.api.answer import Json
from tokenwire_gateway.api.openai.responses.events import ResponseEvents
from tokenwire_gateway.api.openai.responses.items import InputItem, ItemReference, as_messages
from tokenwire_gateway.api.openai.responses.request import ResponseRequest
from tokenwire_gateway.api.openai.responses.route_data import PREFIX, ResponseData
from tokenwire_gateway.streams.generations import ROUTE_DATA, Generations, RouteOptions

_ITEM: TypeAdapter[InputItem] = TypeAdapter(InputItem)


class Past(NamedTuple):
    """A response that has ended."""

    conversation: list[Message]  # all that led to it, and the reply
    output: list[Json]


class Turn(NamedTuple):
    """A response that is about to start."""

    request: Request
    data: ResponseData
    conversation: list[Message]
    options: RouteOptions


async def replay(id: str, data: ResponseData, log: Sequence[Entry]) -> ResponseEvents:
    events = ResponseEvents(id, data)
    await events.take(0, [entry.event for entry in log])
    return events


class EarlierResponses:
    """One caller's earlier responses: those in Redis, and those that its socket has `kept`."""

    def __init__(
        self, generations: Generations, caller: Caller, kept: Mapping[str, Past] | None = None
    ) -> None:
        self._generations, self._caller = generations, caller
        self._kept = kept or {}
        self._outputs = {id: past.output for id, past in self._kept.items()}

    async def turn(
        self, call: ResponseRequest, generates: bool = True, open_responses: bool = False
    ) -> Turn:
        if call.background and not call.store:
            raise invalid("store: must be true for a background response", "store")
        previous = call.previous_response_id
        conversation = await self._conversation(previous) if previous else []
        items = await self._spelt_out(call.input)
        conversation = conversation + as_messages(items, conversation, call.continue_final_message)
        if generates and not conversation:
            raise invalid("input: required", "input")
        # Instructions and tools can be cached alone, but some templates need a user's message.
        request = call.chat_request(conversation or [Message(role="user")])
        if not generates:  # a prompt is computed only for the sake of a token
            request = request.model_copy(update={"max_tokens": 1})
        model = await self._generations.model_for(self._caller, call.model)
        description = call.description(await self._generations.pool.sampling_defaults(model))
        if open_responses and "schema" in (form := description["text"]["format"]):
            form["schema"] = None
        data = ResponseData(
            description,
            len(conversation),
            generates,
            call.field_names(),
            continues=call.continue_final_message,
            open_responses=open_responses,
        )
        webhook = "response" if call.background else None
        options = RouteOptions(data.dumps(), call.store, len(conversation), webhook)
        return Turn(request, data, conversation, options)

    async def response(self, id: str) -> Json:
        """A stored response as it stands."""
        record, log = await self._generations.read(self._caller, id, ROUTE_DATA)
        return (await replay(id, ResponseData.of(id, record), log)).as_it_stands()

    async def _conversation(self, id: str) -> list[Message]:
        if id in self._kept:
            return self._kept[id].conversation
        try:
            reply = await self._generations.reply(self._caller, id, ROUTE_DATA, "request")
            data = ResponseData.of(id, reply.record)
        except TokenwireError as error:
            error.param = "previous_response_id"
            raise
        if not reply.done:
            raise invalid(f"previous_response_id: {id} has not ended", "previous_response_id")
        if "request" not in reply.record:
            raise invalid(f"previous_response_id: {id} never began", "previous_response_id")
        messages = data.conversation(json.loads(reply.record["request"])["messages"])
        return data.followed_by(messages, reply.parts)

    async def _spelt_out(self, items: list[InputItem]) -> list[InputItem]:
        spelt: list[InputItem] = []
        size = 0
        for item in items:
            if not isinstance(item, ItemReference) or not (found := await self._item(item.id)):
                spelt.append(item)
                continue
            size += len(to_json(found))
            if size > limits.MESSAGE_BYTES:
                most = limits.MESSAGE_BYTES
                raise invalid(f"input: references may stand for at most {most} bytes", "input")
            spelt.append(_ITEM.validate_python(found))
        if spelt and isinstance(last := spelt[-1], ItemReference):  # an earlier one becomes a note
            message = (
                f"input: the item {last.id[:80]!r} is not stored, or has expired. "
                "Set `store: false`, so that your client sends each item whole, "
                "or raise the server's `retention`"
            )
            raise TokenwireError("not_found", message, param="input")
        return spelt

    async def _item(self, id: str) -> Json | None:
        """An item's id is its kind, its response's id and its index."""
        response_id = PREFIX + id.partition("_")[2].rpartition("_")[0]
        if response_id not in self._outputs:
            self._outputs[response_id] = await self._output(response_id)
        item = next((each for each in self._outputs[response_id] if each["id"] == id), None)
        if item and item["status"] == "in_progress":
            raise invalid(f"input: the item {id} has not ended", "input")
        return item

    async def _output(self, id: str) -> list[Json]:
        try:
            items: list[Json] = (await self.response(id))["output"]
        except TokenwireError as error:
            if error.code != "not_found":
                raise
            return []
        for item in items:  # scores are most of an item's size, and no part of a message
            for part in item.get("content", ()):
                part.pop("logprobs", None)
        return items
