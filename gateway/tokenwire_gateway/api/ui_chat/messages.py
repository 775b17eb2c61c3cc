"""The AI SDK's messages, which are lists of parts, and the chat messages that they stand for."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import to_json

from tokenwire.content import Text, joined
from tokenwire.request import Lenient, Message, ToolCall

# These are for the page: the AI SDK doesn't show them to a model either.
_FOR_THE_PAGE = ("step-start", "data-", "source-", "custom")


class Part(Lenient):
    """Text, reasoning, a tool's call with its result, or something for the page."""

    type: str = Field(max_length=256)
    text: str | None = None
    id: str | None = None
    data: Any = None
    toolCallId: str = ""
    toolName: str = ""
    state: str | None = None
    input: Any = None
    output: Any = None
    errorText: str = ""

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.is_tool:
            if not self.toolCallId or not self.tool_name:
                raise ValueError("a tool part needs a toolCallId and its tool's name")
        elif self.type in ("text", "reasoning"):
            if self.text is None:
                raise ValueError(f"a {self.type} part needs its text")
        elif not self.type.startswith(_FOR_THE_PAGE):
            raise ValueError(f"parts of type {self.type[:40]!r} are not supported")
        return self

    @property
    def is_tool(self) -> bool:
        return self.type == "dynamic-tool" or self.type.startswith("tool-")

    @property
    def tool_name(self) -> str:
        return self.toolName if self.type == "dynamic-tool" else self.type.removeprefix("tool-")

    @property
    def result(self) -> str | None:
        """What a tool's call came to, or None if it was never answered."""
        if self.state == "output-available":
            return self.output if isinstance(self.output, str) else to_json(self.output).decode()
        if self.state == "output-denied":
            return "The user did not allow this call."
        return self.errorText if self.state == "output-error" else None


class UiMessage(Lenient):
    """One bubble of the page. An assistant's holds every step of a tool loop."""

    id: str | None = Field(None, max_length=256)
    role: Literal["system", "user", "assistant"]
    parts: list[Part]

    def chat_messages(self) -> Iterator[Message]:
        if self.role != "assistant":
            yield Message(role=self.role, content=joined(_texts(self.parts, "text"), "\n"))
            return
        for is_boundary, step in groupby(self.parts, lambda part: part.type == "step-start"):
            if not is_boundary:
                yield from _step_messages(list(step))


def _step_messages(parts: list[Part]) -> Iterator[Message]:
    # A call with no result is left out, since chat templates expect one for each.
    answered = [
        (part, text) for part in parts if part.is_tool and (text := part.result) is not None
    ]
    if (content := joined(_texts(parts, "text"), "")) or answered:
        thought = "".join(each.text for each in _texts(parts, "reasoning")) or None
        calls = [_tool_call(part) for part, _ in answered] or None
        yield Message(
            role="assistant", content=content, reasoning_content=thought, tool_calls=calls
        )
    for part, text in answered:
        yield Message(role="tool", tool_call_id=part.toolCallId, content=joined([Text(text)], ""))


def _tool_call(part: Part) -> ToolCall:
    arguments = to_json(part.input).decode() if isinstance(part.input, dict) else "{}"
    return ToolCall.of(part.toolCallId, part.tool_name, arguments)


def _texts(parts: list[Part], kind: str) -> list[Text]:
    return [Text(part.text) for part in parts if part.type == kind and part.text]
