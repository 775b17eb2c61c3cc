"""The content blocks of a conversation, and the chat messages that they amount to."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenwire.content import Content, Text, joined
from tokenwire.request import Lenient, Message, Role, ToolCall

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

    def call(self) -> ToolCall:
        return ToolCall.of(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


TextBlocks = Annotated[
    list[Annotated[TextBlock | DocumentBlock, Field(discriminator="type")]],
    _blocks_of("text", "document"),
]


class ToolResultBlock(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextBlocks = Field([])
    is_error: bool = False

    def message(self) -> Message:
        parts = joined([Text("Error: " * self.is_error), *_parts(self.content)], "")
        return Message(role="tool", tool_call_id=self.tool_use_id, content=parts)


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


def as_messages(system: TextBlocks, messages: list[MessageParam]) -> list[Message]:
    prompt = joined((Text(text) for block in system if (text := _unbilled(block.text))), "\n")
    chat = [Message(role="system", content=prompt)] if prompt else []
    # Messages in a row of one role are one turn.
    for role, turn in groupby(messages, lambda message: message.role):
        chat += _turn(role, [block for message in turn for block in message.content])
    return chat


def _turn(role: Role, blocks: list[Block]) -> Iterator[Message]:
    results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
    yield from results
    if (parts := _parts(blocks)) or not results:
        thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
        calls = [block.call() for block in blocks if isinstance(block, ToolUseBlock)]
        thought = "\n".join(filter(None, thoughts)) or None
        yield Message(role=role, content=parts, reasoning_content=thought, tool_calls=calls or None)


def _parts(blocks: Iterable[Block]) -> Content:
    texts = [Text(each.text) for each in blocks if isinstance(each, (TextBlock, DocumentBlock))]
    return joined(texts, "\n")


def _unbilled(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING) else text
