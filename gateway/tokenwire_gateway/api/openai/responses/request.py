"""What a call for a Response holds, and the chat request that it amounts to."""

import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic_core import to_json

from tokenwire import limits
from tokenwire.content import Text
from tokenwire.request import METADATA_BYTES, Lenient, Message, Refused, Request
from tokenwire.validation import without_nulls
from tokenwire_gateway.api.answer import Json
from tokenwire_gateway.api.openai.constraints import Constraint, Format
from tokenwire_gateway.api.openai.requests import NEVER_REFUSED, Effort, OpenAiCall
from tokenwire_gateway.api.openai.responses.items import InputItem
from tokenwire_gateway.api.openai.responses.tools import Choice, Tools, chat_options, listed
from tokenwire_gateway.api.openai.responses.updates import with_updates

VERSION_HEADER = "OpenResponses-Version"
# Open Responses knows five efforts.
_EFFORTS = {each: each for each in ("none", "low", "medium", "high", "xhigh")}
_EFFORTS |= {"minimal": "low", "max": "xhigh"}


class TextFormat(Format):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: Annotated[str | None, NEVER_REFUSED] = None

    def listed(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        schema = self.constraint("text.format").value
        named = self.model_dump(include={"type", "name", "description"})
        return named | {"schema": schema, "strict": True}  # a format is always enforced


class TextOptions(Lenient):
    format: TextFormat = TextFormat()


class Reasoning(Lenient):
    effort: Effort = None
    summary: Annotated[Literal["auto", "concise", "detailed"] | None, NEVER_REFUSED] = None


class _Echoed(Lenient):
    """The fields that the response object repeats as they came."""

    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    parallel_tool_calls: bool = True
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    background: bool = False
    store: bool = True
    metadata: Annotated[dict[str, str], BeforeValidator(without_nulls)] = Field({}, max_length=16)
    max_tool_calls: Annotated[int | None, NEVER_REFUSED] = None
    safety_identifier: Annotated[str | None, NEVER_REFUSED] = None


class ResponseRequest(_Echoed, OpenAiCall):
    """A call to create a response."""

    input: list[InputItem] = Field([], max_length=limits.MESSAGES)
    tools: Tools = Field([])
    tool_choice: Choice = "auto"
    text: TextOptions = TextOptions()
    reasoning: Annotated[Reasoning | None, NEVER_REFUSED] = None
    include: list[str] = Field([])
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    conversation: Refused = None
    prompt: Refused = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _text_or_items(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    @model_validator(mode="before")
    @classmethod
    def _as_its_items_change_it(cls, fields: Any) -> Any:
        return with_updates(fields) if isinstance(fields, dict) else fields

    def spellings(self) -> list[Constraint]:
        return [self.text.format.constraint("text.format"), *super().spellings()]

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"messages": "input"}

    def chat_request(self, conversation: Sequence[Message]) -> Request:
        instructions = self.instructions
        system = [Message(role="system", content=(Text(instructions),))] if instructions else []
        # The Response repeats metadata of any size; the generation takes it only if it is small.
        small = len(to_json(self.metadata)) <= METADATA_BYTES
        return self.request(
            messages=[*system, *conversation],
            max_tokens=self.max_output_tokens or self.max_tokens,
            **chat_options(listed(self.tools), self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            logprobs="message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            reasoning_effort=self.reasoning and self.reasoning.effort,
            metadata=self.metadata if self.metadata and small else None,
        )

    def description(self, model_defaults: Mapping[str, float]) -> Json:
        """What the response object repeats of this call."""
        asked = self.model_dump(include={"temperature", "top_p"})
        reasoning = self.reasoning or Reasoning()
        effort = _EFFORTS.get(reasoning.effort or "")
        common = {"frequency_penalty", "presence_penalty", "prompt_cache_key", "truncation"}
        return self.model_dump(include=common.union(_Echoed.model_fields)) | {
            "created_at": int(time.time()),
            **{k: model_defaults.get(k, 1.0) if v is None else v for k, v in asked.items()},
            "tools": listed(self.tools),
            **self.model_dump(include={"tool_choice"}, exclude_none=True),
            "text": {"format": self.text.format.listed()},
            "reasoning": {"effort": effort, "summary": reasoning.summary},
            "service_tier": "default",
        }
