"""What POST /v1/responses takes, and the chat request that it amounts to."""

import time
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator

from tokenwire import limits
from tokenwire.request import Content, Function, Lenient, Refused, Request, ToolMode
from tokenwire.validation import without_nulls
from tokenwire_gateway.api.answer import Event
from tokenwire_gateway.api.openai.requests import Call, ResponseFormat, SchemaFormat


class InputMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class InputCall(Lenient):
    call_id: str
    name: str
    arguments: str


class InputCallOutput(Lenient):
    call_id: str
    output: Content


class InputReasoning(Lenient):
    """Earlier thinking, which is not shown to the model again."""


_KINDS = ("message", "function_call", "function_call_output", "reasoning")


def _kind(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


InputItem = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputCall, Tag("function_call")]
    | Annotated[InputCallOutput, Tag("function_call_output")]
    | Annotated[InputReasoning, Tag("reasoning")],
    Discriminator(_kind),
]


class FunctionTool(Function):
    type: Literal["function"]
    strict: bool | None = None


class TextFormat(SchemaFormat):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Lenient):
    format: TextFormat = TextFormat(type="text")


class ResponseRequest(Call):
    """A call to create a response."""

    input: list[InputItem] = Field([], max_length=limits.MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[FunctionTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolMode | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    include: list[str] = Field([])
    background: bool = False
    store: bool = True
    metadata: Annotated[dict[str, str], BeforeValidator(without_nulls)] = Field({}, max_length=16)
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: Literal["disabled"] = "disabled"
    conversation: Refused = None
    prompt: Refused = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _text_or_items(cls, items: Any) -> Any:
        for item in items if isinstance(items, list) else ():
            if _kind(item) not in _KINDS:
                raise ValueError(f"items of type {_kind(item)[:40]!r} are not supported")
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    @field_validator("tools", "tool_choice", mode="before")
    @classmethod
    def _functions_only(cls, value: Any) -> Any:
        for tool in value if isinstance(value, list) else [value]:
            if isinstance(tool, dict) and tool.get("type") != "function":
                kind = str(tool.get("type"))[:40]
                raise ValueError(f"only functions are supported, got type {kind!r}")
        return value

    def chat_request(self, history: list[Event]) -> Request:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice, text = self.tool_choice, self.text.format
        return self.request(
            messages=[*system, *history, *self._messages()],
            max_tokens=self.max_output_tokens or self.max_tokens,
            tools=[_chat_tool(tool) for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else _chat_tool(choice),
            parallel_tool_calls=self.parallel_tool_calls,
            json_schema=ResponseFormat(type=text.type, json_schema=text).constraint("text.format"),
            logprobs="message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def description(self) -> Event:
        """The fields of the response object that never change."""
        echoed = {"instructions", "previous_response_id", "max_output_tokens", "temperature"}
        echoed |= {"top_p", "tools", "tool_choice", "parallel_tool_calls", "background", "store"}
        echoed |= {"metadata", "truncation"}
        text = self.text.model_dump(by_alias=True, exclude_none=True)
        return self.model_dump(include=echoed) | {"text": text, "created_at": int(time.time())}

    def _messages(self) -> list[Event]:
        messages: list[Event] = []
        for item in self.input:
            if isinstance(item, InputMessage):
                messages.append(item.model_dump())
            elif isinstance(item, InputCallOutput):
                result = {"tool_call_id": item.call_id, "content": item.output}
                messages.append({"role": "tool"} | result)
            elif isinstance(item, InputCall):
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                call = {"id": item.call_id, "function": item.model_dump(exclude={"call_id"})}
                messages[-1].setdefault("tool_calls", []).append(call)
        return messages


def _chat_tool(tool: FunctionTool) -> Event:
    return {"function": tool.model_dump(include=set(Function.model_fields))}
