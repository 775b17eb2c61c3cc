"""POST /v1/chat/completions."""

from typing import Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from pydantic import Field

from tokenwire import limits
from tokenwire.parts import Parts
from tokenwire.protocol import Score
from tokenwire.request import ChatOptions, Message, Refused
from tokenwire_gateway.api.answer import Answer, Event
from tokenwire_gateway.api.openai import shapes
from tokenwire_gateway.api.openai.choices import Choices, finish_reason, token_name
from tokenwire_gateway.api.openai.requests import ChoicesCall
from tokenwire_gateway.web.bodies import read_body, request_body
from tokenwire_gateway.web.dependencies import CallerDep, GenerationsDep

router = APIRouter()

_DELTA_NAMES = {"text": "content", "reasoning": "reasoning_content", "tool_calls": "tool_calls"}


class ChatRequest(ChoicesCall, ChatOptions):
    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    modalities: list[Literal["text"]] = Field(["text"])
    audio: Refused = None
    functions: Refused = None
    function_call: Refused = None
    web_search_options: Refused = None


def chat_score(score: Score) -> Event:
    return {"token": token_name(score), "logprob": score["logprob"], "bytes": score["bytes"]}


def chat_scores(event: Event) -> list[Event]:
    """None for a special token, so that the scores' bytes join to the text."""
    if "logprob" not in event or event.get("special"):
        return []
    alternatives = [chat_score(other) for other in event.get("top_logprobs", ())]
    return [chat_score(event) | {"top_logprobs": alternatives}]  # type: ignore[arg-type]


class _Choice:
    """What one choice has said so far."""

    def __init__(self) -> None:
        self.parts = Parts()
        self.scores: list[Event] = []
        self.has_tool_calls = False

    def finish_reason(self, done: Event) -> str:
        reason = finish_reason(done)
        complete = reason == "stop" and done["finish_reason"] != "user_stopped"
        return "tool_calls" if self.has_tool_calls and complete else reason


class _Chat(Choices):
    """Translates generations into chat completions."""

    prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, call: ChatRequest) -> None:
        shared = {*ChatOptions.model_fields, "messages", "logprobs", "top_logprobs"}
        request = call.request(
            **call.model_dump(include=shared, exclude_unset=True),
            max_tokens=call.max_completion_tokens or call.max_tokens,
        )
        super().__init__(call, [request])
        self._choices = [_Choice() for _ in self.requests]
        self._opened = False

    def deltas(self, index: int, event: Event) -> list[Event]:
        choice = self._choices[index]
        chunks: list[Event] = []
        if not self._opened:
            # All at once: the SDK's stream helper needs the choices to first appear in order.
            self._opened = True
            opening = {"delta": {"role": "assistant", "content": ""}}
            chunks += [opening | {"index": each} for each in range(len(self._choices))]
        if event["type"] not in ("token", "done"):
            return chunks
        choice.has_tool_calls |= "tool_calls" in event
        scores = chat_scores(event)
        if not self.streamed:
            choice.parts.add(event)
            choice.scores += scores
            return []
        delta = {name: event[field] for field, name in _DELTA_NAMES.items() if event.get(field)}
        if delta or scores:
            chunks.append({"delta": delta, "logprobs": {"content": scores} if scores else None})
        if event["type"] == "done":
            chunks.append({"delta": {}, "finish_reason": choice.finish_reason(event)})
        return chunks

    def whole(self, index: int, done: Event) -> Event:
        choice = self._choices[index]
        return {
            "message": choice.parts.message(),
            "logprobs": {"content": choice.scores} if self.requests[0].wants_logprobs else None,
            "finish_reason": choice.finish_reason(done),
        }


@router.post(
    "/v1/chat/completions",
    openapi_extra=request_body(ChatRequest),
    responses=shapes.responses(shapes.ChatCompletion, shapes.ChatChunk),
)
async def create_chat_completion(
    http: HttpRequest, generations: GenerationsDep, caller: CallerDep
) -> Answer:
    """Answer a conversation."""
    return await _Chat(await read_body(http, ChatRequest)).answer(generations, caller)
