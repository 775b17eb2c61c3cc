"""Renders messages with a chat template. What the template would drop goes into their text."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from tokenwire.errors import SetupError, TokenwireError, invalid
from tokenwire.request import FunctionCall, Message, Request
from tokenwire.validation import parse_object, validate
from tokenwire_workers.text.tag_parser import CALL_CLOSE, CALL_OPEN

Json = dict[str, Any]

# For a model that has no template. docs/protocol.md shows what it makes.
_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
    "{% endfor %}Assistant:"
)
_TOOL_GUIDE = (
    "You can call these tools:\n{tools}\n\nTo call one, reply in this form:\n"
    f'{CALL_OPEN}\n{{{{"name": <its name>, "arguments": <a JSON object>}}}}\n{CALL_CLOSE}'
)
_PROBE = "qzj0"  # a text that no template holds of itself
_REFUSALS = (TemplateError, TypeError, ValueError, LookupError)
# Would be taken as arguments of `apply_chat_template`, and not as variables of the template.
_RESERVED = {"conversation", "messages", "tools", "documents", "chat_template", "tokenize"}
_RESERVED |= {"add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"}


class ChatTemplate:
    """A model's template, probed once for which parts of a conversation it shows."""

    def __init__(self, tokenizer: Any, file: str | None = None) -> None:
        self._tokenizer = tokenizer
        self.is_transcript = not (file or tokenizer.chat_template)
        self._source = _read(file) if file else _TRANSCRIPT if self.is_transcript else None
        user = {"role": "user", "content": "a"}
        if file and not self._shows([user | {"content": _PROBE}]):
            raise SetupError(f"--chat-template: {file} is no Jinja template of messages")
        self._shows_system = self._shows([{"role": "system", "content": _PROBE}, user])
        self._shows_name = self._shows([user | {"name": _PROBE}])
        # Mistral's templates refuse an id that isn't nine letters and digits.
        takes_any_id = self._knows_tools(user, "call_0123456789abcdef")
        self._shows_tools = takes_any_id or self._knows_tools(user, _short_id(""))
        self._call_id: Callable[[str], str] = str if takes_any_id else _short_id

    def render(self, request: Request) -> str:
        variables = request.chat_template_kwargs
        if reserved := _RESERVED.intersection(variables):
            field = "chat_template_kwargs"
            raise invalid(f"{field}: can't set {', '.join(sorted(reserved))}", field)
        offered = request.tools if request.tool_choice != "none" else []
        tools = [
            tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in offered
        ]
        messages = [self._adapt(message) for message in request.messages or []]
        if tools and not self._shows_tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            guide = Message(role="system", content=_TOOL_GUIDE.format(tools=listed))
            after_system = 1 if messages[0]["role"] == "system" else 0
            messages.insert(after_system, self._adapt(guide))
            tools = []
        try:
            return self._render(_merge_adjacent(messages), tools or None, **variables)
        except _REFUSALS as error:
            raise invalid(f"messages: refused by the chat template: {error}", "messages") from None

    def _adapt(self, message: Message) -> Json:
        fields = message.model_dump(exclude_none=True)
        if not message.tool_calls:  # some templates ask only whether the field is there
            fields.pop("tool_calls", None)
        for call in fields.get("tool_calls", ()):
            call["id"], function = self._call_id(call["id"]), call["function"]
            # Templates want an object, where OpenAI has a string. One that holds none stays.
            with suppress(TypeError, TokenwireError):
                parsed = {"arguments": parse_object(function["arguments"] or "{}")}
                function["arguments"] = validate(FunctionCall, function | parsed).arguments
        if message.tool_call_id is not None:
            fields["tool_call_id"] = self._call_id(message.tool_call_id)
        if message.name and not self._shows_name and message.role != "tool":
            fields["content"] = f"{message.name}: {message.content}"
        if message.role in ("system", "developer"):
            fields |= {"role": "system" if self._shows_system else "user", "joins": True}
        elif message.role == "tool" and not self._shows_tools:
            result = f"<tool_response>\n{message.content}\n</tool_response>"
            fields = {"role": "user", "content": result, "joins": True}
        elif "tool_calls" in fields and not self._shows_tools:
            calls = [
                json.dumps(c["function"], ensure_ascii=False) for c in fields.pop("tool_calls")
            ]
            tagged = [f"{CALL_OPEN}\n{call}\n{CALL_CLOSE}" for call in calls]
            fields["content"] = "\n".join(filter(None, [fields["content"], *tagged]))
        return fields

    def _render(self, messages: list[Json], tools: list[Json] | None, **variables: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=self._source,
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )
        return text

    def _shows(
        self, messages: list[Json], tools: list[Json] | None = None, suffixes: str = ""
    ) -> bool:
        try:
            text = self._render(messages, tools)
        except _REFUSALS:
            return False
        return _PROBE in text and all(_PROBE + suffix in text for suffix in suffixes)

    def _knows_tools(self, user: Json, call_id: str) -> bool:
        """Whether it shows tools, calls and results alike."""
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        function = {"name": "f", "description": _PROBE + "1", "parameters": schema}
        used = {"name": "f", "arguments": {"x": _PROBE + "2"}}
        call = {"id": call_id, "type": "function", "function": used}
        messages: list[Json] = [
            user,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": _PROBE + "3"},
        ]
        return self._shows(messages, [{"type": "function", "function": function}], suffixes="123")


def _short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _merge_adjacent(messages: list[Json]) -> list[Json]:
    """Many templates take one system message only, and want the other roles to alternate."""
    joined: list[Json] = []
    last_joins = False
    for message in messages:
        joins = message.pop("joins", False)
        if (joins or last_joins) and joined and joined[-1]["role"] == message["role"]:
            joined[-1]["content"] += "\n\n" + message["content"]
        else:
            joined.append(message)
        last_joins = joins
    return joined


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"--chat-template: can't read {path}: {error}") from None
