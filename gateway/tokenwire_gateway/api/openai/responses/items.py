"""The items of a Response's `input`, and the chat messages that they amount to."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from tokenwire.content import Content, Part, Unread, joined, of_type, placed
from tokenwire.errors import invalid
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
    call_id: str | None = None
    output: Content


class _Thought(Lenient):
    text: str


class InputReasoning(Lenient):
    """Earlier thinking. The chat template decides whether the model sees it again."""

    content: Annotated[list[_Thought] | None, NEVER_REFUSED] = None
    summary: Annotated[list[_Thought] | None, NEVER_REFUSED] = None


class ItemReference(Lenient):
    """Replaced by its item before messages are made, unless that is no longer stored."""

    id: str


class OtherItem(Lenient):
    """Of a type that only OpenAI's servers make or read."""

    type: str
    call_id: Annotated[str | None, NEVER_REFUSED] = None


_KINDS = {
    "message": "message",
    "function_call": "function_call",
    "custom_tool_call": "custom_tool_call",
    "function_call_output": "call_output",
    "custom_tool_call_output": "call_output",
    "reasoning": "reasoning",
    "item_reference": "item_reference",
}
# These leave no gap: the answer after a search says what was found, and the rest are settings.
_SKIPPED = {"web_search_call", "tool_search_call", "mcp_list_tools", "reasoning_deadline"}
_SKIPPED |= {"additional_tools", "tool_search_output", "configuration_update"}
_REQUESTS = ("compaction_trigger", "mcp_approval_response")  # the user's, if they come last


def _type_of(item: Any) -> str:
    if not isinstance(item, dict):
        return "message"
    only_an_id = "id" in item and "role" not in item and "content" not in item
    return str(item.get("type") or ("item_reference" if only_an_id else "message"))


InputItem = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputCall, Tag("function_call")]
    | Annotated[InputCustomCall, Tag("custom_tool_call")]
    | Annotated[InputCallOutput, Tag("call_output")]
    | Annotated[InputReasoning, Tag("reasoning")]
    | Annotated[ItemReference, Tag("item_reference")]
    | Annotated[OtherItem, Tag("other")],
    Discriminator(lambda item: _KINDS.get(_type_of(item), "other")),
]


def as_messages(
    items: Sequence[InputItem], before: Sequence[Message] = (), goes_on: bool = False
) -> list[Message]:
    """What follows `before`. A turn's thinking, text and calls are items, but one message."""
    messages: list[Message] = []
    thoughts: list[str] = []
    added: dict[int, list[Part]] = defaultdict(list)  # by the index of their message
    # By id: whether the prompt has the call, as opposed to a note.
    shown = {call.id: True for message in before for call in message.tool_calls or ()}
    calls_lost = False  # with their ids, so that any output may be theirs
    for number, item in enumerate(items):
        if isinstance(item, InputReasoning):
            thoughts += [each.text for each in item.content or item.summary or ()]
            continue
        if isinstance(item, OtherItem):
            shown.setdefault(item.call_id or "", False)
            if item.type in _SKIPPED:
                continue
            asks = item.type in _REQUESTS or not (before or messages)
            earlier = not asks or number < len(items) - 1
            if not (earlier and messages) or messages[-1].role in ("system", "developer"):
                messages.append(Message(role="user", content=()))
            note = [of_type(item.type, "an item")]
            added[len(messages) - 1] += placed(note, within="input", index=number, earlier=earlier)
            continue
        if isinstance(item, ItemReference):
            if item.id.startswith("rs_"):  # thinking leaves no gap
                continue
            calls_lost |= not item.id.startswith("msg_")
            _open_reply(messages)
            added[len(messages) - 1].append(Unread("an earlier reply, which is no longer stored"))
        elif isinstance(item, InputCallOutput):
            if calls_lost and item.call_id is not None:
                shown.setdefault(item.call_id, False)
            messages.append(_result(item, number, shown))
        elif isinstance(item, InputMessage):
            parts = tuple(placed(item.content, within=f"input.{number}.content"))
            if item.role == "assistant" and messages and messages[-1].tool_calls:
                added[len(messages) - 1] += parts  # results must follow their calls
            else:
                messages.append(Message(role=item.role, content=parts))
        elif isinstance(item, InputCall | InputCustomCall):
            _open_reply(messages)
            name = function_name(item.name, item.namespace)
            calls = messages[-1].tool_calls = messages[-1].tool_calls or []
            calls.append(ToolCall.of(item.call_id, name, item.arguments))
            shown[item.call_id] = True
        if thoughts and messages[-1].role == "assistant" and messages[-1].reasoning_content is None:
            messages[-1].reasoning_content = "\n".join(thoughts)
        thoughts = []
    if thoughts and goes_on:
        messages.append(Message(role="assistant", reasoning_content="\n".join(thoughts)))
    for index, more in added.items():
        messages[index].parts = joined([*messages[index].parts, *more], "")
    return messages


def _open_reply(messages: list[Message]) -> None:
    if not messages or messages[-1].role != "assistant":
        messages.append(Message(role="assistant", content=()))


def _result(item: InputCallOutput, number: int, shown: Mapping[str, bool]) -> Message:
    if item.call_id is not None and item.call_id not in shown:
        place = f"input.{number}.call_id"
        raise invalid(f"{place}: no call before it has the id {item.call_id[:80]!r}", place)
    if item.call_id is not None and shown[item.call_id]:
        return Message(role="tool", tool_call_id=item.call_id, content=item.output)
    # Chat templates have no place for a result without its call.
    return Message(role="user", content=tuple(placed(item.output, earlier=True)))
