"""The AI SDK's messages, which are lists of parts, and the chat messages that they stand for."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import to_json

from tokenwire import content
from tokenwire.content import Text, joined
from tokenwire.request import Lenient, Message, ToolCall

# These are for the page: the AI SDK doesn't show them to a model either.
_FOR_THE_PAGE = ("step-start", "data-", "source-", "custom")


class Part(Lenient):
    """Text, reasoning, a file, a tool's call with its result, or something for the page."""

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
    url: str | None = None
    mediaType: str = ""
    filename: str | None = None
    parts: list["Part"] = Field([])  # of a user's message that was put in between two steps

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.is_tool:
            if not self.toolCallId or not self.tool_name:
                raise ValueError("a tool part needs a toolCallId and its tool's name")
        elif self.type in ("text", "reasoning") and self.text is None:
            raise ValueError(f"a {self.type} part needs its text")
        return self

    def for_the_model(self) -> list[content.Part]:
        if self.type == "file":
            return [content.attached(self.url, self.mediaType, self.filename)]
        if self.is_tool or self.type == "reasoning" or self.type.startswith(_FOR_THE_PAGE):
            return []
        if self.type == "text":
            return [Text(self.text)] if self.text else []
        return [content.of_type(self.type)]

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

    def chat_messages(self, number: int, goes_on: bool) -> Iterator[Message]:
        if self.role != "assistant":
            yield Message(
                role=self.role, content=_said(self.parts, within=f"messages.{number}.parts")
            )
            return
        # A step that follows no tool's result is the rest of the one before it.
        step: list[Part] = []
        answered = False
        for part in self.parts:
            if part.type == "steering-message" or (part.type == "step-start" and answered):
                yield from _step_messages(step, goes_on=False)
                step, answered = [], False
            if part.type == "steering-message":
                yield Message(role="user", content=_said(part.parts, earlier=True))
                continue
            step.append(part)
            answered |= part.is_tool and part.result is not None
        yield from _step_messages(step, goes_on)


def _said(parts: list[Part], **place: object) -> content.Content:
    numbered = content.numbered(part.for_the_model() for part in parts)
    return joined(content.placed(numbered, **place), "\n")


def _step_messages(parts: list[Part], goes_on: bool) -> Iterator[Message]:
    # A call with no result is left out, since chat templates expect one for each.
    answered = [
        (part, text) for part in parts if part.is_tool and (text := part.result) is not None
    ]
    said = joined([each for part in parts for each in part.for_the_model()], "")
    thought = "".join(part.text or "" for part in parts if part.type == "reasoning") or None
    if said or answered or (thought and goes_on):
        calls = [_tool_call(part) for part, _ in answered] or None
        yield Message(role="assistant", content=said, reasoning_content=thought, tool_calls=calls)
    for part, text in answered:
        result = joined(_with_files(part.output) or [Text(text)], "\n")
        yield Message(role="tool", tool_call_id=part.toolCallId, content=result)


def _with_files(output: Any) -> list[content.Part]:
    """A tool's output as MCP or `toModelOutput` has it, if it holds a file. Else it is JSON."""
    items = output.get("content") or output.get("value") if isinstance(output, dict) else None
    parts: list[content.Part] = []
    has_file = False
    for item in items if isinstance(items, list) else ():
        fields = item if isinstance(item, dict) else {}
        if "data" in fields and (media_type := fields.get("mediaType") or fields.get("mimeType")):
            data, has_file = fields["data"], True
            data = data.get("data") if isinstance(data, dict) else data
            parts.append(content.attached(data, str(media_type), fields.get("filename")))
        else:
            text = fields.get("text")
            parts.append(Text(text if isinstance(text, str) else to_json(item).decode()))
    return parts if has_file else []


def _tool_call(part: Part) -> ToolCall:
    arguments = to_json(part.input).decode() if isinstance(part.input, dict) else "{}"
    return ToolCall.of(part.toolCallId, part.tool_name, arguments)
