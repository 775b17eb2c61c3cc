"""The content blocks of a conversation, and the chat messages that they amount to."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenwire.request import Lenient
from tokenwire_gateway.api.answer import Event

# Claude Code opens its system prompt with this line. It changes, so no prefix would cache.
_BILLING = "x-anthropic-billing-header:"


def _blocks_of(*kinds: str) -> BeforeValidator:
    def check(content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        for block in content if isinstance(content, list) else ():
            if isinstance(block, dict) and block.get("type") not in kinds:
                kind = str(block.get("type"))[:40]
                raise ValueError(f"blocks of type {kind!r} are not supported here")
        return content

    return BeforeValidator(check, json_schema_input_type=str | list[dict[str, Any]])


class TextBlock(Lenient):
    type: Literal["text"]
    text: str


class PlainText(Lenient):
    type: Literal["text"]
    data: str


class DocumentBlock(Lenient):
    type: Literal["document"]
    source: PlainText
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class ThinkingBlock(Lenient):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Lenient):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> Event:
        arguments = json.dumps(self.input, ensure_ascii=False)
        return {"id": self.id, "function": {"name": self.name, "arguments": arguments}}


TextBlocks = Annotated[
    list[Annotated[TextBlock | DocumentBlock, Field(discriminator="type")]],
    _blocks_of("text", "document"),
]


class ToolResultBlock(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextBlocks = Field([])
    is_error: bool = False

    def message(self) -> Event:
        text = ("Error: " if self.is_error else "") + _text(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


Block = Annotated[
    TextBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]
_ROLES = {ThinkingBlock: "assistant", ToolUseBlock: "assistant", ToolResultBlock: "user"}


class MessageParam(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block],
        _blocks_of("text", "document", "thinking", "redacted_thinking", "tool_use", "tool_result"),
    ]

    @model_validator(mode="after")
    def _blocks_fit_the_role(self) -> Self:
        for block in self.content:
            if (role := _ROLES.get(type(block), self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message of the {role}")
        return self


def as_messages(system: TextBlocks, messages: list[MessageParam]) -> list[Event]:
    prompt = "\n".join(filter(None, (_unbilled(block.text) for block in system)))
    chat: list[Event] = [{"role": "system", "content": prompt}] if prompt else []
    # Messages in a row of one role are one turn.
    for role, turn in groupby(messages, lambda message: message.role):
        chat += _turn(role, [block for message in turn for block in message.content])
    return chat


def _turn(role: str, blocks: list[Block]) -> Iterator[Event]:
    results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
    yield from results
    thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
    calls = [block.call() for block in blocks if isinstance(block, ToolUseBlock)]
    optional = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": calls}
    if (text := _text(blocks)) or not results:
        yield {"role": role, "content": text} | {k: v for k, v in optional.items() if v}


def _text(blocks: Iterable[Block]) -> str:
    return "\n".join(each.text for each in blocks if isinstance(each, TextBlock | DocumentBlock))


def _unbilled(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING) else text
