"""What crosses the bus besides events, and the constants that both sides and the scripts share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from pydantic import BaseModel

from tokenwire import limits
from tokenwire.jobs import SIDE_SLOTS, Job, Kind
from tokenwire.protocol import Frame
from tokenwire.request import Request

# Of the bus's messages. Raise it when a request gains a field: a worker that can't read a request
# leaves it to one of its version.
VERSION = 2
OLDEST_READER = 2  # no older worker can read the logs that this version writes

LEASE_MS = 2000  # how long a worker's claim lasts unless renewed
WATCH_MS = 1200  # how long a generation counts as watched unless renewed
MODEL_MEMORY_MS = 60_000  # how long requests still queue for a model whose last worker left
LONGEST_MS = limits.TIMEOUT_SECONDS * 1000
LARGE_BYTES = 2**18  # larger calls and answers go one at a time, to spare Redis's buffers
# The upper bounds of the histograms of waits, of time to first token and of time between tokens.
BUCKETS_MS = (2, 5, 10, 20, 35, 50, 75, 100, 200, 500, 1000, 2000, 5000, 10_000, 30_000, 120_000)

# What becomes of a generation that nobody watches.
Unwatched = Literal["pause", "stop", "run"]

# A strike is a worker lost with no token since. This many fail a generation, and it runs
# isolated for the last, so that only the one that kills workers is failed.
MAX_STRIKES = 3

RESUMED_RANK = 0  # a generation that has begun goes ahead of its owner's new work
NORMAL_RANK = 2
RANKS = {"high": 1, "normal": NORMAL_RANK, "low": 3}
LONG_RANK = 4  # of one that waits for a worker with a larger context


class Task(NamedTuple):
    """A Celery task that is to be sent."""

    address: str
    worker: str  # its id
    job: str
    # For Flower to show.
    model: str
    key: str | None
    subject: str | None

    @classmethod
    def each(cls, placed: list[list[Any]]) -> list["Task"]:
        """From a script's answer, which names a worker by its id in a lane."""
        return [cls(address, member.partition("\n")[0], *rest) for address, member, *rest in placed]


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
    kind: Kind = "generate"
    version: int = VERSION
    config: str = ""  # a digest of what else decides the logits
    diffusion: bool = False
    images: bool = False  # whether it reads them
    aliases: list[str] = []  # other names for its model, in which * stands for anything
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
        worker.alive = bool(alive)
        worker.prompt_tokens, worker.cached_tokens = prompt_tokens, cached_tokens
        return worker

    @property
    def serving(self) -> bool:
        return self.alive and self.available and not self.draining

    @property
    def slots_by_job(self) -> dict[Job, int]:
        side = SIDE_SLOTS.items() if self.kind == "generate" else ()
        return dict[Job, int](side) | {self.kind: self.slots}

    @property
    def free_slots(self) -> int:
        return max(0, self.slots - self.busy) if self.serving else 0


@dataclass(frozen=True)
class Origin:
    """The start that a reply takes over from an earlier one, by `continue_from`."""

    tokens: list[dict[str, Any]]  # of their events, `token_id` and any scores
    lineage: str  # what that reply's worker recorded of its prompt; empty if it never began


@dataclass(frozen=True)
class Claim:
    """The right to run a job, with all that is needed to do so."""

    address: str
    fence: str
    seq: int
    request: Request
    prompt_ids: list[int] | None
    events: list[Frame]
    strikes: int  # workers lost since its last token
    reply_format: str | None = None  # as it was begun; empty if the record names none
    request_id: str | None = None
    traceparent: str | None = None
    pinned_options: dict[str, Any] = field(default_factory=dict)  # by its first worker
    attempt: int = 1
    waited_ms: int = 0  # since it last queued
    largest_context: int = 0  # among the workers that serve its model
    job: str = "generate"
    origin: Origin | None = None
    end_thinking: Event = field(default_factory=Event, compare=False)  # set once that is asked for
    read_image: Callable[[str], bytes] = field(
        default=dict[str, bytes]().__getitem__, compare=False
    )  # by digest

    @property
    def needs_isolation(self) -> bool:
        """It may be what kills workers, so it runs alone until its next token."""
        return self.strikes >= MAX_STRIKES - 1


class Update(TypedDict):
    """What one step adds to one generation. With nothing in it, it still reads the stop key."""

    address: str
    fence: str
    after: int
    events: list[Frame]
    tokens: int
    record: list[str | int]  # fields and values, alternating
    draft: NotRequired[str]  # published before the events, and not logged
    finish: NotRequired[str]
    error: NotRequired[str]
    release: NotRequired[bool]
