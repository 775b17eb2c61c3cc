"""The items of a Response's `input`, and the chat messages that they amount to."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Tag

from tokenwire.content import Content, Part, joined
from tokenwire.request import Lenient, Message, ToolCall
from tokenwire_gateway.api.openai.requests import NEVER_REFUSED
from tokenwire_gateway.api.openai.responses.tools import function_name


class InputMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _InputToolCall(Lenient):
    call_id: str
    name: str
    namespace: str | None = None


class InputCall(_InputToolCall):
    arguments: str


class InputCustomCall(_InputToolCall):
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


def as_messages(items: Iterable[InputItem]) -> list[Any]:
    """A turn's thinking, text and calls are items of their own, but one message.

    Each is a `Message`, except that the last is in its stored form, to which a reply may be added.
    """
    messages: list[Message] = []
    thoughts: list[str] = []
    after_calls: dict[int, list[Part]] = defaultdict(list)  # by the index of their message
    for item in items:
        if isinstance(item, InputReasoning):
            thoughts += [each.text for each in item.content or item.summary or ()]
            continue
        if isinstance(item, InputCallOutput):
            messages.append(Message(role="tool", tool_call_id=item.call_id, content=item.output))
        elif isinstance(item, InputMessage):
            if item.role == "assistant" and messages and messages[-1].tool_calls:
                after_calls[len(messages) - 1] += item.content  # results must follow their calls
            else:
                messages.append(Message(role=item.role, content=item.content))
        elif isinstance(item, InputCall | InputCustomCall):
            if not messages or messages[-1].role != "assistant":
                messages.append(Message(role="assistant", content=()))
            name = function_name(item.name, item.namespace)
            calls = messages[-1].tool_calls = messages[-1].tool_calls or []
            calls.append(ToolCall.of(item.call_id, name, item.arguments))
        if thoughts and messages[-1].role == "assistant" and messages[-1].reasoning_content is None:
            messages[-1].reasoning_content = "\n".join(thoughts)
        thoughts = []
    for index, parts in after_calls.items():
        messages[index].parts = joined([*messages[index].parts, *parts], "")
    return [*messages[:-1], *(last.model_dump(exclude_unset=True) for last in messages[-1:])]
