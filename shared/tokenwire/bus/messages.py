"""What crosses the bus besides events, which tokenwire.protocol describes."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from pydantic import BaseModel

from tokenwire.request import Request

# Of the bus's messages. Raise it when a request gains a field: a worker that can't read a request
# leaves it to one of its version. Release 1225521 had none, which reads as 0.
VERSION = 2

# What becomes of a generation that nobody watches.
Unwatched = Literal["pause", "stop", "run"]

# A strike is a worker lost with no token since. This many fail a generation, and it runs
# isolated for the last, so that only the one that kills workers is failed.
MAX_STRIKES = 3

RESUMED_RANK = 0  # a generation that has begun goes ahead of its owner's new work
RANKS = {"high": 1, "normal": 2, "low": 3}


class Task(NamedTuple):
    """A Celery task that is to be sent."""

    address: str
    worker: str  # its id


class WorkerInfo(BaseModel):
    """What a worker says of itself in each heartbeat."""

    id: str
    name: str
    model: str
    weights: str
    device: str
    backend: str
    context: int
    chat_template: bool
    started: int
    slots: int
    version: int = VERSION
    config: str = ""  # a digest of what else decides the logits
    diffusion: bool = False
    sampling: dict[str, float] = {}  # the model's defaults
    busy: int = 0
    draining: bool = False
    available: bool = True  # False while its decoder can't serve
    pages: int = 0
    pages_used: int = 0
    tokens_computed: int = 0
    drafts_run: int = 0
    drafts_accepted: int = 0
    alive: bool = True
    # Of the generations that ended on it. The bus counts these.
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @classmethod
    def parse(cls, info: str, alive: int, prompt_tokens: int, cached_tokens: int) -> "WorkerInfo":
        worker = cls.model_validate_json(info)
        if "version" not in worker.model_fields_set:
            worker.version = 0
        worker.alive = bool(alive)
        worker.prompt_tokens, worker.cached_tokens = prompt_tokens, cached_tokens
        return worker

    @property
    def serving(self) -> bool:
        return self.alive and self.available and not self.draining and self.version > 0

    @property
    def free_slots(self) -> int:
        return max(0, self.slots - self.busy) if self.serving else 0


@dataclass(frozen=True)
class Claim:
    """The right to continue a generation, with all that is needed to do so."""

    address: str
    fence: str
    seq: int
    request: Request
    prompt_ids: list[int] | None
    events: list[str]
    strikes: int  # workers lost since its last token
    reply_format: str | None = None  # as it was begun; empty if the record names none
    request_id: str | None = None
    traceparent: str | None = None
    terms: dict[str, Any] = field(default_factory=dict)  # the options that its first worker fixed
    attempt: int = 1
    waited_ms: int = 0  # since it last queued
    largest_context: int = 0  # among the workers that serve its model

    @property
    def needs_isolation(self) -> bool:
        """It may be what kills workers, so it runs alone until its next token."""
        return self.strikes >= MAX_STRIKES - 1


class Update(TypedDict):
    """What one step adds to one generation. With nothing in it, it still reads the stop key."""

    address: str
    fence: str
    after: int
    events: list[str]
    tokens: int
    record: list[str | int]  # fields and values, alternating
    draft: NotRequired[str]  # published before the events, and not logged
    finish: NotRequired[str]
    error: NotRequired[str]
    release: NotRequired[bool]
