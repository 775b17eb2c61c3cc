"""The items of a Response's `input`, and the chat messages that they amount to."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Tag

from tokenwire.request import Content, Lenient
from tokenwire_gateway.api.answer import Event
from tokenwire_gateway.api.openai.requests import NEVER_REFUSED
from tokenwire_gateway.api.openai.responses.tools import function_name


class InputMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Call(Lenient):
    call_id: str
    name: str
    namespace: str | None = None


class InputCall(_Call):
    arguments: str


class InputCustomCall(_Call):
    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({"input": self.input}, ensure_ascii=False)


class InputCallOutput(Lenient):
    call_id: str
    output: Content


class _Thought(Lenient):
    text: str


class InputReasoning(Lenient):
    """Earlier thinking. The chat template decides whether the model sees it again."""

    content: Annotated[list[_Thought] | None, NEVER_REFUSED] = None
    summary: Annotated[list[_Thought] | None, NEVER_REFUSED] = None


class ItemReference(Lenient):
    id: str


_KINDS = {
    "message": "message",
    "function_call": "function_call",
    "custom_tool_call": "custom_tool_call",
    "function_call_output": "call_output",
    "custom_tool_call_output": "call_output",
    "reasoning": "reasoning",
    "item_reference": "item_reference",
}


def _type_of(item: Any) -> str:
    if not isinstance(item, dict):
        return "message"
    only_an_id = "id" in item and "role" not in item and "content" not in item
    return str(item.get("type") or ("item_reference" if only_an_id else "message"))


def _supported(item: Any) -> Any:
    if _type_of(item) not in _KINDS:
        raise ValueError(f"items of type {_type_of(item)[:40]!r} are not supported")
    return item


InputItem = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputCall, Tag("function_call")]
    | Annotated[InputCustomCall, Tag("custom_tool_call")]
    | Annotated[InputCallOutput, Tag("call_output")]
    | Annotated[InputReasoning, Tag("reasoning")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(lambda item: _KINDS[_type_of(item)]),
    BeforeValidator(_supported),
]


def as_messages(items: Iterable[InputItem]) -> list[Event]:
    """A turn's thinking, text and calls are items of their own, but one message."""
    messages: list[Event] = []
    thoughts: list[str] = []
    for item in items:
        if isinstance(item, InputReasoning):
            thoughts += [each.text for each in item.content or item.summary or ()]
            continue
        last = messages[-1] if messages else {}
        if isinstance(item, InputCallOutput):
            messages.append(
                {"role": "tool", "tool_call_id": item.call_id, "content": [item.output]}
            )
        elif isinstance(item, InputMessage):
            if item.role == "assistant" and "tool_calls" in last:  # results must follow their calls
                last["content"].append(item.content)
            else:
                messages.append({"role": item.role, "content": [item.content]})
        elif isinstance(item, InputCall | InputCustomCall):
            if last.get("role") != "assistant":
                messages.append({"role": "assistant", "content": []})
            name = function_name(item.name, item.namespace)
            call = {"id": item.call_id, "function": {"name": name, "arguments": item.arguments}}
            messages[-1].setdefault("tool_calls", []).append(call)
        if thoughts and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("reasoning_content", "\n".join(thoughts))
        thoughts = []
    return [message | {"content": "".join(message["content"])} for message in messages]
