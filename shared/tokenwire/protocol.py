"""The frames of /v1/ws. docs/protocol.md describes them."""

import json
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_json
from typing_extensions import TypedDict  # the one that pydantic can read on Python 3.11

from tokenwire.errors import invalid
from tokenwire.request import Request
from tokenwire.validation import validate

ID_PATTERN = r"^[A-Za-z0-9_-]{1,64}$"
Id = Annotated[str, Field(pattern=ID_PATTERN)]
State = Literal["queued", "running", "paused", "done"]
FinishReason = Literal[
    "eos_token",
    "stop_sequence",
    "user_stopped",
    "max_length",
    "max_nfe",
    "repetition",
    "constraint_violation",
    "error",
]

MASK_TEXT = "<|MASK|>"  # how a draft shows a position that is still open

SCORES_START = ',"scores":['  # they come last in a `prompt_scores` frame

CLOSE_UNAUTHORIZED = 4401
CLOSE_TRY_AGAIN = 1013
FINAL_CLOSE_CODES = {1008, 1009, CLOSE_UNAUTHORIZED}


class Generate(Request):
    id: Id | None = None
    subject: str | None = Field(None, exclude=True, description="The end user to act as")

    @model_validator(mode="before")
    @classmethod
    def _refuse_counting(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "count_only" in fields:
            raise ValueError("count_only: unknown option")
        return fields


class _Command(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Stop(_Command):
    id: Id
    subject: str | None = None


class Attach(_Command):
    id: Id
    subject: str | None = None
    after: int = Field(-1, ge=-1, lt=2**53)
    crc: int | None = Field(None, ge=0, lt=2**32)


class Detach(_Command):
    id: Id


class Auth(_Command):
    token: str = Field(max_length=4096)


Command = Generate | Stop | Attach | Detach | Auth
_COMMANDS: dict[str, type[Command]] = {
    "generate": Generate,
    "stop": Stop,
    "attach": Attach,
    "detach": Detach,
    "auth": Auth,
}


def parse_command(frame: dict[str, Any]) -> Command:
    kind = frame.get("type")
    if not isinstance(kind, str) or kind not in _COMMANDS:
        given = ascii(kind)[:40] if kind is not None else "none"
        raise invalid(f"type: must be one of {', '.join(_COMMANDS)}, got {given}", "type")
    fields = {name: value for name, value in frame.items() if name not in ("type", "ref")}
    return validate(_COMMANDS[kind], fields)


class Usage(TypedDict):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Score(TypedDict):
    """A token and how likely the model found it. A prompt's first token has no logprob."""

    token_id: int
    bytes: list[int]
    logprob: float | None
    special: NotRequired[bool]  # it adds no text
    top_logprobs: NotRequired[list["Score"]]


def encode(kind: str, **fields: Any) -> str:
    """One server frame. `type` comes first, so that `is_done` needs no parser."""
    return to_json({"type": kind, **fields}).decode()


def is_draft(frame: str) -> bool:
    return frame.startswith('{"type":"draft"')


def has_prompt_scores(frame: str) -> bool:
    """In a log that an earlier release wrote, that event can run to many megabytes."""
    return frame.startswith('{"type":"prompt_scores"')


def scores_head(frame: str) -> dict[str, Any]:
    """The fields of a `prompt_scores` frame other than its scores."""
    head: dict[str, Any] = json.loads(frame[: frame.index(SCORES_START)] + "}")
    return head


def is_done(frame: str) -> bool:
    return frame.startswith('{"type":"done"')
