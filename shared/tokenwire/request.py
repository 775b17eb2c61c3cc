"""What to generate. Workers accept nothing but a `Request` that has passed these checks."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from tokenwire import limits
from tokenwire.validation import without_nulls

Priority = Literal["high", "normal", "low"]


class Lenient(BaseModel):
    """Unknown and null fields count as absent; the known ones must have the right type."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return without_nulls(fields)


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text", "refusal"):
            raise ValueError(f"only text parts are supported, got type {str(kind)[:40]!r}")
        text = part.get("refusal" if kind == "refusal" else "text")
        if not isinstance(text, str):
            raise ValueError("a text part needs a string as its text")
        texts.append(text)
    return "\n".join(texts)


Content = Annotated[
    str, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, Any]])
]


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""
    name: str | None = None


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
    stop: list[Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]] = Field(
        [], max_length=limits.STOP_STRINGS
    )
    ignore_eos: bool = False
    priority: Priority = "normal"
    timeout: float | None = Field(None, gt=0, le=limits.TIMEOUT_SECONDS)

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


class Request(Options):
    model_config = ConfigDict(extra="forbid")

    prompt: str | list[int] | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool = False
    background: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _text_or_token_ids(cls, prompt: Any) -> Any:
        ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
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
        return self

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0
