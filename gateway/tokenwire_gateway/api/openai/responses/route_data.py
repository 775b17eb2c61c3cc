"""A Response's route data: what is stored beside its generation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from tokenwire.content import joined
from tokenwire.deltas import Parts
from tokenwire.errors import TokenwireError
from tokenwire.request import Message
from tokenwire_gateway.api.answer import Json
from tokenwire_gateway.streams.generations import ROUTE_DATA

PREFIX = "resp_"  # of a Response's id
_OWN = "_tokenwire"


@dataclass(frozen=True)
class ResponseData:
    """All that a gateway needs, beside the log, to give a Response or to go on from it."""

    description: Json  # what the response object repeats of its call
    # How many of the request's last messages are the conversation. Those before them, the
    # instructions and a token's system prompt, don't carry over. None: all but the instructions.
    messages: int | None = None
    generates: bool = True  # False if it only warms the cache
    field_names: dict[str, str] = field(default_factory=lambda: {"messages": "input"})
    continues: bool = False  # its reply is the rest of the conversation's last message
    open_responses: bool = False  # its caller chose that schema where OpenAI's SDK differs

    def dumps(self) -> str:
        own = {name: value for name, value in vars(self).items() if name != "description"}
        return json.dumps(self.description | {_OWN: own})

    @classmethod
    def of(cls, id: str, record: Mapping[str, str], unstored: bool = False) -> Self:
        """From a generation's record, which must be a Response's."""
        if id.startswith(PREFIX) and ROUTE_DATA in record:
            description = json.loads(record[ROUTE_DATA])
            own = description.pop(_OWN, {})
            if unstored or description["store"]:
                return cls(description, **own)
        raise TokenwireError("not_found", f"{id} is no stored response")

    def conversation(self, stored: list[Json]) -> list[Message]:
        messages = list(map(Message.model_validate, stored))
        if self.messages is None:
            return messages[1:] if self.description["instructions"] else messages
        return messages[len(messages) - self.messages :]

    def followed_by(self, conversation: list[Message], reply: Parts) -> list[Message]:
        if not self.generates:
            return conversation
        message = Message.model_validate(reply.message())
        if not self.continues:
            return [*conversation, message]
        *before, begun = conversation
        message.parts = joined(begun.parts + message.parts, "")
        message.reasoning_content = (begun.reasoning_content or "") + reply.reasoning or None
        return [*before, message]
