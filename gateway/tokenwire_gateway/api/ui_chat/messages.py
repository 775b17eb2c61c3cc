"""The AI SDK's messages, which are lists of parts, and the chat messages that they stand for."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import to_json

from tokenwire.request import Lenient

# These are for the page: the AI SDK doesn't show them to a model either.
_FOR_THE_PAGE = ("step-start", "data-", "source-", "custom")


class Part(Lenient):
    """Text, reasoning, a tool's call with its result, or something for the page."""

    type: str = Field(max_length=256)
    text: str | None = None
    id: str | None = None
    data: Any = None
    toolCallId: str | None = None
    toolName: str | None = None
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
    def tool_name(self) -> str | None:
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

    def chat_messages(self) -> Iterator[dict[str, Any]]:
        if self.role != "assistant":
            yield {"role": self.role, "content": _joined(self.parts, "text", "\n")}
            return
        for is_boundary, step in groupby(self.parts, lambda part: part.type == "step-start"):
            if not is_boundary:
                yield from _step_messages(list(step))


def _step_messages(parts: list[Part]) -> Iterator[dict[str, Any]]:
    # A call with no result is left out, since chat templates expect one for each.
    answered = [part for part in parts if part.is_tool and part.result is not None]
    text = _joined(parts, "text")
    if text or answered:
        yield {
            "role": "assistant",
            "content": text,
            "reasoning_content": _joined(parts, "reasoning") or None,
            "tool_calls": [_tool_call(part) for part in answered] or None,
        }
    for part in answered:
        yield {"role": "tool", "tool_call_id": part.toolCallId, "content": part.result}


def _tool_call(part: Part) -> dict[str, Any]:
    arguments = to_json(part.input).decode() if isinstance(part.input, dict) else "{}"
    return {"id": part.toolCallId, "function": {"name": part.tool_name, "arguments": arguments}}


def _joined(parts: list[Part], kind: str, separator: str = "") -> str:
    return separator.join(part.text for part in parts if part.type == kind and part.text)
