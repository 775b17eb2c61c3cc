"""A Response's route data: what is stored beside its generation."""

import json
from dataclasses import dataclass, field

from tokenwire.content import joined
from tokenwire.deltas import Parts
from tokenwire.request import Message
from tokenwire_gateway.api.answer import Json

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
    def loads(cls, text: str) -> "ResponseData":
        description = json.loads(text)
        own = description.pop(_OWN, {})
        return cls(description, **own)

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
