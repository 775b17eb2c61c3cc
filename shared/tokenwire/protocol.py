"""The frames of /v1/ws. docs/protocol.md describes them."""

import json
from typing import Annotated, Any, Literal, NotRequired, get_args

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json
from typing_extensions import TypedDict  # the one that pydantic can read on Python 3.11

from tokenwire.errors import invalid
from tokenwire.request import Request
from tokenwire.validation import validate

ID_PATTERN = r"^[A-Za-z0-9_-]{1,64}$"
Id = Annotated[str, Field(pattern=ID_PATTERN)]
State = Literal["queued", "running", "paused", "done"]

# A finish reason is listed under its outcome, which is all that a dialect needs to know of it.
Outcome = Literal["completed", "cancelled", "incomplete", "failed"]
_Completed = Literal["eos_token", "stop_sequence"]
_Cancelled = Literal["user_stopped"]
_Incomplete = Literal["max_length", "max_nfe", "repetition"]  # a limit ended it, not the model
_Failed = Literal["constraint_violation", "error"]  # these come with an `error`
FinishReason = Literal[_Completed, _Cancelled, _Incomplete, _Failed]

MASK_TEXT = "<|MASK|>"  # how a draft shows a position that is still open

SCORES_START = ',"scores":['  # they come last in a `prompt_scores` frame

CLOSE_UNAUTHORIZED = 4401
CLOSE_TRY_AGAIN = 1013
FINAL_CLOSE_CODES = {1008, 1009, CLOSE_UNAUTHORIZED}


class Generate(Request):
    id: Id | None = None
    subject: str | None = Field(None, exclude=True, description="The end user to act as")


class _Command(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Stop(_Command):
    id: Id
    subject: str | None = None


class EndThinking(Stop):
    pass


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
    "end_thinking": EndThinking,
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


class Event(TypedDict, total=False):
    """A generation's event, parsed. docs/protocol.md says which types have which fields."""

    type: Literal["accepted", "queued", "started", "prompt_scores", "token", "draft", "done"]
    id: str
    seq: int
    model: str
    position: int
    prompt_tokens: int
    system_fingerprint: str
    prompt: str
    scores: list[Score]
    token_id: int
    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    nfe: int
    finish_reason: str
    stop_sequence: str
    usage: Usage
    timings: dict[str, int]
    error: dict[str, str]


def outcome_of(finish_reason: str) -> Outcome:
    """A reason that only a newer worker knows counts as incomplete."""
    if finish_reason in get_args(_Completed):
        return "completed"
    if finish_reason in get_args(_Cancelled):
        return "cancelled"
    return "failed" if finish_reason in get_args(_Failed) else "incomplete"


class Frame(str):
    """A server frame's JSON, with its type beside it, so that it can be relayed unparsed."""

    __slots__ = ("type",)
    type: str

    @classmethod
    def of(cls, type: str, text: str) -> "Frame":
        frame = cls(text)
        frame.type = type
        return frame


def encode(kind: str, **fields: Any) -> Frame:
    return Frame.of(kind, to_json({"type": kind, **fields}).decode())


def scores_head(frame: str) -> dict[str, Any]:
    """The fields of a `prompt_scores` frame other than its scores, which can run to megabytes."""
    head: dict[str, Any] = json.loads(frame[: frame.index(SCORES_START)] + "}")
    return head
