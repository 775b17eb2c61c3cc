"""What to generate. Workers accept nothing but a `Request` that has passed these checks."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from tokenwire import limits
from tokenwire.content import Content, Image
from tokenwire.validation import without_nulls

Priority = Literal["high", "normal", "low"]
Truncation = Literal["auto", "disabled"]

METADATA_BYTES = 16 * 2**10  # room for the most that OpenAI's `metadata` may hold


class Lenient(BaseModel):
    """Unknown and null fields count as absent; the known ones must have the right type."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return without_nulls(fields)


def _refuse(value: Any) -> Any:
    if value not in ("", []):
        raise ValueError("not supported")
    return value


# A feature that would change the answer must not be dropped without a word.
Refused = Annotated[Any, AfterValidator(_refuse), Field(description="Not supported")]


def _limit_size(value: Any, most: int = limits.SCHEMA_BYTES) -> Any:
    size = len(to_json(value))
    if size > most:
        raise ValueError(f"may have at most {most} bytes, got {size}")
    return value


def _check_metadata(metadata: dict[str, Any]) -> Any:
    json.dumps(_limit_size(metadata, METADATA_BYTES), allow_nan=False)  # NaN would return as null
    return metadata


Schema = Annotated[dict[str, Any], AfterValidator(_limit_size)]
GrammarText = Annotated[str, Field(min_length=1), AfterValidator(_limit_size)]
Metadata = Annotated[dict[str, Any], AfterValidator(_check_metadata)]
ChatId = Annotated[str, Field(min_length=1, max_length=256)]
StopString = Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
ToolMode = Literal["auto", "none", "required"]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class Function(Lenient):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Lenient):
    type: Literal["function"] = "function"
    function: Function


class FunctionCall(Lenient):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, call: Any) -> Any:
        if not isinstance(call, dict) or not isinstance(custom := call.get("custom"), dict):
            return call
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
        return {"id": call.get("id"), "function": function}

    @classmethod
    def of(cls, id: str, name: str, arguments: str) -> Self:
        return cls.model_validate({"id": id, "function": {"name": name, "arguments": arguments}})


def _respelt(message: dict[str, Any]) -> dict[str, Any]:
    """Reads the other names that clients have for reasoning, content, media and calls."""
    message = dict(message)
    if isinstance(thought := message.get("reasoning"), str):
        message["reasoning_content"] = message.get("reasoning_content") or thought
    if message.get("refusal") and not message.get("content"):
        message["content"] = message["refusal"]
    if message.get("role") == "function":
        message["role"] = "tool"
    if call := message.pop("function_call", None):
        message["tool_calls"] = message.get("tool_calls") or [{"function": call}]
    for name in ("audio", "images"):
        if message.pop(name, None):
            content = message.get("content") or []
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            message["content"] = [*parts, {"type": name}]
    return message


class Message(Lenient):
    """One message of a conversation, in OpenAI's chat form. Every dialect makes these."""

    model_config = ConfigDict(serialize_by_alias=True)

    role: Role
    parts: Content = Field((), alias="content")
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    # These are read into the fields above.
    function_call: Any = Field(None, exclude=True)
    audio: Any = Field(None, exclude=True)
    images: Any = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return without_nulls(_respelt(fields)) if isinstance(fields, dict) else fields

    @property
    def content(self) -> str:
        """The text that stands for its parts in a prompt."""
        return "".join([part.text for part in self.parts])


def _tag_tool_choice(choice: Any) -> str:
    return "mode" if isinstance(choice, str) else "tool"


ToolChoice = Annotated[
    Annotated[ToolMode, Tag("mode")] | Annotated[Tool, Tag("tool")],
    Discriminator(_tag_tool_choice),
]


class ChatOptions(Lenient):
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS), AfterValidator(_limit_size)] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Annotated[
        dict[str, bool | int | float | str], BeforeValidator(without_nulls)
    ] = Field({}, max_length=32)
    continue_final_message: bool = False
    reasoning_effort: str | None = Field(
        None, max_length=32, description="none, minimal, low, medium, high or xhigh"
    )


class ContinueFrom(Lenient):
    """An earlier reply, and the last event of its log to take over."""

    model_config = ConfigDict(extra="forbid")

    id: str = Field(max_length=64)
    after: int | None = Field(None, ge=0, lt=2**53, description="A seq; all of it by default")


class Options(Lenient):
    """What every route takes under the same name. A sampling option of None is the model's."""

    model: str | None = Field(None, max_length=512)
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="0 or -1 turns it off")
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=limits.LOGIT_BIASES
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[StopString] = Field([], max_length=limits.STOP_STRINGS)
    ignore_eos: bool = False
    max_nfe: int | None = Field(None, ge=1, lt=2**31)
    max_repetition_run: int | None = Field(None, ge=1, lt=2**31)
    continue_from: ContinueFrom | None = None
    thinking_budget: int | None = Field(None, ge=0, lt=2**31, description="In tokens")
    priority: Priority = "normal"
    timeout: float | None = Field(None, gt=0, le=limits.TIMEOUT_SECONDS)
    truncation: Truncation = "disabled"
    chat: ChatId | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_stop_or_many(cls, stop: Any) -> Any:
        if isinstance(stop, str):
            return [stop] if stop else []
        return stop

    @field_validator("logit_bias")
    @classmethod
    def _keys_are_token_ids(cls, biases: dict[str, float]) -> dict[str, float]:
        for key in biases:
            if not (key.isascii() and key.isdigit() and len(key) < 10):
                raise ValueError(f"keys must be token ids, got {key[:40]!r}")
        return biases


class Request(Options, ChatOptions):
    """A validated request for one generation, which every route makes and workers read."""

    model_config = ConfigDict(extra="forbid")

    prompt: str | list[int] | None = None
    messages: list[Message] | None = Field(None, min_length=1, max_length=limits.MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool = False
    drafts: bool = False
    json_schema: Schema | None = None
    regex: GrammarText | None = None
    grammar: GrammarText | None = None
    background: bool = False
    metadata: Metadata | None = None
    prompt_cache_key: str | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _text_or_token_ids(cls, prompt: Any) -> Any:
        ids = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
        if not ids and not isinstance(prompt, str):
            raise ValueError("must be a string or an array of token ids")
        if not prompt:
            raise ValueError("must not be empty")
        return prompt

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens: must be at least 1 without echo, got 0")
        if sum(each is not None for each in (self.json_schema, self.regex, self.grammar)) > 1:
            raise ValueError("give at most one of json_schema, regex and grammar")
        if self.tools and self.messages is None:
            raise ValueError("tools: need messages, not a prompt")
        if self.continue_final_message:
            last = self.messages[-1] if self.messages else None
            if not last or last.role != "assistant" or last.tool_calls:
                wanted = "the assistant's, with no tool calls"
                raise ValueError(f"continue_final_message: the last message must be {wanted}")
        if self.must_call and not self.callable_tools:
            named = self.tool_choice
            wanted = f"the tool {named.function.name!r}" if isinstance(named, Tool) else "a tool"
            raise ValueError(f"tool_choice: needs {wanted} in tools")
        return self

    @property
    def images(self) -> dict[str, bytes | None]:
        """By digest, with their bytes if any part still has them."""
        parts = (part for message in self.messages or () for part in message.parts)
        found: dict[str, bytes | None] = {}
        for image in (part for part in parts if isinstance(part, Image)):
            found[image.digest] = image.data or found.get(image.digest)
        return found

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_tools(self) -> list[Function]:
        functions = [tool.function for tool in self.tools if self.tool_choice != "none"]
        if isinstance(self.tool_choice, Tool):
            return [each for each in functions if each.name == self.tool_choice.function.name]
        return functions

    @property
    def needs_grammar(self) -> bool:
        strict = any(tool.strict for tool in self.callable_tools)
        return bool(self.json_schema or self.regex or self.grammar or self.must_call or strict)

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0
