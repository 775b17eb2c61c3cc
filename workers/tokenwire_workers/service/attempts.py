"""What every Celery task does: claim a job, attempt it, and tell the operator how that ended."""

import logging
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tokenwire.bus import keys
from tokenwire.bus.lifecycle.pieces import PieceClaim
from tokenwire.bus.messages import Claim, Task, WorkerInfo
from tokenwire.bus.server.failures import persist
from tokenwire.bus.worker import WorkerBus
from tokenwire.errors import TokenwireError
from tokenwire.jobs import Job
from tokenwire.logs import about
from tokenwire.request import Request
from tokenwire.settings import WorkerSettings
from tokenwire.spans import Turn, request_attributes, write_spans
from tokenwire_workers.embedding.batcher import Batcher
from tokenwire_workers.engine.loop import Engine
from tokenwire_workers.text.prompting.encoder import NeedsLargerContext

JobClaim = TypeVar("JobClaim", Claim, PieceClaim)
Result = TypeVar("Result")
Summary = dict[str, str | int]  # an attempt's outcome, and its counts of tokens

_PREEMPTED = "gave way"  # the outcome's name in log lines and spans, which operators search for

log = logging.getLogger(__name__)


class GenerationFailed(Exception):
    """Marks the task as failed in Flower. It holds the error's code, and no text of a request."""


@dataclass
class Attempts(ABC, Generic[JobClaim]):
    """This worker's claims, each from its task's arrival to its outcome."""

    info: WorkerInfo
    model: Any  # each kind of attempt says which
    bus: WorkerBus
    send: Callable[[list[Task]], None]
    settings: WorkerSettings

    def __post_init__(self) -> None:
        # For the heartbeat to renew: addresses by fence, for each kind of job.
        self.claims: dict[Job, dict[str, str]] = {job: {} for job in self.info.slots_by_job}
        self._errors: dict[str, str] = {}  # error codes by fence
        # Jobs that have cost workers go one at a time, so that another death names its cause.
        self._isolation = threading.Lock()
        self.engine: Engine | Batcher

    def run(self, job: Job, address: str) -> Summary:
        if self.info.draining or not self._is_available():
            return {"outcome": "passed on"}  # the heartbeat gives its reservation back
        fence = secrets.token_hex(8)
        self.claims[job][fence] = address
        try:
            claim = self._retry(lambda: self._claim(job, address, fence))
            if claim is None:
                return {"outcome": "skipped"}
            began = time.time()
            summary = self._attempt(claim)
        finally:
            del self.claims[job][fence]
            code = self._errors.pop(fence, "timeout or stream_lost")
            was_preempted = self._free_slot(job, address, fence)
        if was_preempted:
            summary["outcome"] = _PREEMPTED
        error = code if summary["outcome"] in ("error", "constraint_violation") else None
        self._report(claim, began, summary, error)
        if error:
            raise GenerationFailed(error)
        return summary

    @abstractmethod
    def update_info(self) -> None:
        """Bring what a heartbeat says of the engine up to date."""

    @abstractmethod
    def _claim(self, job: Job, address: str, fence: str) -> JobClaim | None: ...

    @abstractmethod
    def _attempt(self, claim: JobClaim) -> Summary: ...

    def _is_available(self) -> bool:
        return True

    def _free_slot(self, job: Job, address: str, fence: str) -> bool:
        """Have it given to whoever is next. Returns whether the attempt was preempted."""
        return False

    def _retry(self, call: Callable[[], Result]) -> Result | None:
        return persist(call, self.settings.outage_timeout, lambda: self.info.draining)

    def _report(self, claim: JobClaim, began: float, summary: Summary, error: str | None) -> None:
        """A log line, and spans for the attempt and for its wait."""
        id, outcome = keys.id_of(claim.address), summary["outcome"]
        line = " ".join(f"{name}={value}" for name, value in summary.items())
        log.info("%s", line, extra=about(id, request_id=claim.request_id))
        # A gateway writes the spans of a lost attempt, since its worker is usually dead.
        if not claim.traceparent or outcome == "lost":
            return
        request = claim.request
        asked = request_attributes(request) if isinstance(request, Request) else request.attributes
        attributes = {**asked, "tokenwire.outcome": outcome}
        # Only on the last attempt, so that a sum over spans counts each token once.
        if outcome not in ("queued", "paused", _PREEMPTED):
            attributes["gen_ai.response.finish_reasons"] = [str(outcome)]
            attributes["gen_ai.usage.input_tokens"] = summary.get("prompt_tokens")
            attributes["gen_ai.usage.output_tokens"] = summary.get("completion_tokens")
        times = (claim.waited_ms, round(began * 1000), round(time.time() * 1000))
        turn = Turn(claim.traceparent, id, self.info.model, claim.attempt, *times, self.info.name)
        write_spans(turn, attributes, error)


@contextmanager
def reading(address: str) -> Iterator[None]:
    try:
        yield
    except (TokenwireError, NeedsLargerContext):
        raise
    except Exception:
        log.exception("can't be prepared", extra=about(keys.id_of(address)))
        raise TokenwireError("engine_error", "the worker failed to read the request") from None
