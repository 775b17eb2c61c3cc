"""POST /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal, cast

from fastapi import APIRouter
from pydantic import Discriminator, Field, Tag

from tokenwire import limits
from tokenwire.deltas import Parts
from tokenwire.errors import invalid
from tokenwire.protocol import Event, Score
from tokenwire.request import (
    ChatOptions,
    Function,
    Lenient,
    Message,
    Refused,
    Request,
    Tool,
    ToolMode,
)
from tokenwire_gateway.api.answer import Answer, Json
from tokenwire_gateway.api.call import CallDep
from tokenwire_gateway.api.openai import shapes
from tokenwire_gateway.api.openai.choices import Choices, token_name
from tokenwire_gateway.api.openai.requests import NEVER_REFUSED, ChoicesCall, Effort
from tokenwire_gateway.web.bodies import request_body

router = APIRouter()

_DELTA_NAMES = {"text": "content", "reasoning": "reasoning_content", "tool_calls": "tool_calls"}


class ChatFunction(Function):
    strict: Annotated[bool | None, NEVER_REFUSED] = None


class ChatTool(Tool):
    function: ChatFunction


class Allowed(Lenient):
    mode: ToolMode = "auto"
    tools: list[Tool]


class AllowedTools(Lenient):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


def tag_choice(choice: Any) -> str:
    if isinstance(choice, str):
        return "mode"
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "allowed" if kind == "allowed_tools" else "tool"


class ChatRequest(ChoicesCall):
    """A call to answer a conversation."""

    unsupported: ClassVar = ChoicesCall.unsupported | {
        "add_special_tokens": (False,),
        "echo": (False,),
    }

    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    tools: list[ChatTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Annotated[
        Annotated[ToolMode, Tag("mode")]
        | Annotated[Tool, Tag("tool")]
        | Annotated[AllowedTools, Tag("allowed")],
        Discriminator(tag_choice),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: list[Literal["text"]] = Field(["text"])
    audio: Refused = None
    functions: Refused = None
    function_call: Refused = None
    web_search_options: Refused = None

    def chat_request(self) -> Request:
        if self.add_generation_prompt == self.continue_final_message:
            message = (
                "add_generation_prompt: must be false with continue_final_message, and only then"
            )
            raise invalid(message, "add_generation_prompt")
        shared = {*ChatOptions.model_fields, "logprobs", "top_logprobs"}
        fields = self.model_dump(include=shared - {"tool_choice"}, exclude_unset=True)
        fields["messages"] = self.messages
        if isinstance(self.tool_choice, AllowedTools):
            fields |= self._only(self.tool_choice.allowed_tools)
        else:
            choice = self.tool_choice
            fields["tool_choice"] = choice if isinstance(choice, str) else choice.model_dump()
        return self.request(**fields, max_tokens=self.max_completion_tokens or self.max_tokens)

    def _only(self, allowed: Allowed) -> Json:
        names = {tool.function.name for tool in allowed.tools}
        if missing := names - {tool.function.name for tool in self.tools}:
            raise invalid(f"tool_choice: needs the tool {min(missing)!r} in tools", "tool_choice")
        tools = [tool.model_dump() for tool in self.tools if tool.function.name in names]
        return {"tools": tools, "tool_choice": allowed.mode}


def chat_score(score: Score) -> Json:
    return {"token": token_name(score), "logprob": score["logprob"], "bytes": score["bytes"]}


def chat_scores(event: Event) -> list[Json]:
    """None for a special token, so that the scores' bytes join to the text."""
    if "logprob" not in event or event.get("special"):
        return []
    score = cast(Score, event)
    alternatives = [chat_score(other) for other in score.get("top_logprobs", ())]
    return [chat_score(score) | {"top_logprobs": alternatives}]


class _Chat(Choices):
    """Translates generations into chat completions."""

    prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, call: ChatRequest) -> None:
        super().__init__(call, [call.chat_request()])
        self._parts = [Parts() for _ in self.requests]
        self._scores: list[list[Json]] = [[] for _ in self.requests]
        self._opened = False

    def deltas(self, index: int, event: Event) -> list[Json]:
        chunks: list[Json] = []
        if not self._opened and event["type"] not in ("accepted", "queued"):
            # All at once: the SDK's stream helper needs the choices to first appear in order.
            self._opened = True
            opening = {"delta": {"role": "assistant", "content": ""}}
            chunks += [opening | {"index": each} for each in range(len(self.requests))]
        if event["type"] not in ("token", "done"):
            return chunks
        scores = chat_scores(event)
        if not self.streamed:
            self._parts[index].add(event)
            self._scores[index] += scores
            return []
        delta = {name: value for field, name in _DELTA_NAMES.items() if (value := event.get(field))}
        if delta or scores:
            chunks.append({"delta": delta, "logprobs": {"content": scores} if scores else None})
        if event["type"] == "done":
            chunks.append({"delta": {}} | self.ending(index, event))
        return chunks

    def choice(self, index: int, done: Event) -> Json:
        logprobs = {"content": self._scores[index]} if self.requests[0].wants_logprobs else None
        whole = {"message": self._parts[index].message(), "logprobs": logprobs}
        return whole | self.ending(index, done)


@router.post(
    "/v1/chat/completions",
    openapi_extra=request_body(ChatRequest),
    responses=shapes.responses(shapes.ChatCompletion, shapes.ChatChunk),
)
async def create_chat_completion(http: CallDep) -> Answer:
    """Answer a conversation."""
    return await _Chat(await http.read(ChatRequest)).answer(http)
