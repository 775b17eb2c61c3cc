"""What the OpenAI routes answer, for the OpenAPI page. A test holds real answers to these."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from tokenwire.protocol import FinishReason
from tokenwire.request import ToolCall
from tokenwire_gateway.web.bodies import schema_reference

Finish = Literal["stop", "length", "tool_calls"]


class _Shape(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Error(_Shape):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(_Shape):
    error: Error


class CachedTokens(_Shape):
    cached_tokens: int


class TokenUsage(_Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class _Head(_Shape):
    id: str
    created: int
    model: str
    system_fingerprint: str | None = None
    usage: TokenUsage | None = None


class CompletionLogprobs(_Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Shape):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Finish | None
    native_finish_reason: FinishReason | None = None


class Completion(_Head):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TokenLogprob(_Shape):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list["TokenLogprob"] = []


class ChatLogprobs(_Shape):
    content: list[TokenLogprob]


class ToolCallDelta(_Shape):
    index: int
    id: str | None = None
    type: Literal["function"] | None = None
    function: dict[Literal["name", "arguments"], str]


class _AssistantText(_Shape):
    role: Literal["assistant"] = "assistant"
    content: str | None = None
    reasoning_content: str | None = None


class ChatMessage(_AssistantText):
    tool_calls: list[ToolCall] = []


class ChatDelta(_AssistantText):
    tool_calls: list[ToolCallDelta] = []


class _ChatChoice(_Shape):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None
    native_finish_reason: FinishReason | None = None


class ChatChoice(_ChatChoice):
    message: ChatMessage


class ChatChunkChoice(_ChatChoice):
    delta: ChatDelta


class ChatCompletion(_Head):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunk(_Head):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class OutputPart(_Shape):
    type: Literal["output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: list[Any] = []
    logprobs: list[TokenLogprob] = []


class OutputItem(_Shape):
    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call"]
    status: Literal["in_progress", "completed", "incomplete"]
    role: Literal["assistant"] | None = None
    content: list[OutputPart] = []
    summary: list[OutputPart] = []
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None


class ResponseUsage(_Shape):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class Response(BaseModel):
    """It also repeats the options of its request."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    output: list[OutputItem]
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason", "native_finish_reason"], str] | None
    usage: ResponseUsage | None


class ResponseEvent(BaseModel):
    type: str
    sequence_number: int
    response: Response | None = None
    item: OutputItem | None = None
    part: OutputPart | None = None
    delta: str | None = None
    error: Error | None = None


class DeletedResponse(_Shape):
    id: str
    object: Literal["response"] = "response"
    deleted: Literal[True] = True


class InputTokens(_Shape):
    object: Literal["response.input_tokens"] = "response.input_tokens"
    input_tokens: int


def responses(
    whole: type[BaseModel], chunk: type[BaseModel] | None = None
) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`. With `stream`, each `data:` line holds a `chunk`."""
    success: dict[str, Any] = {"model": whole}
    if chunk:
        success["content"] = {"text/event-stream": {"schema": schema_reference(chunk)}}
    return {200: success, "4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}}
