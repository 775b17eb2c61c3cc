"""What a Celery task does: claim a job, and do it or hand it to the engine and wait."""

import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, TypeVar

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim, Task, Update, WorkerInfo
from tokenwire.bus.server.failures import Outage, persist
from tokenwire.bus.worker import WorkerBus
from tokenwire.errors import TokenwireError
from tokenwire.jobs import Job, lane_of
from tokenwire.logs import about
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.engine.loop import Engine
from tokenwire_workers.engine.outbox import Outbox
from tokenwire_workers.service.pinned_options import prepare_with_pinned_options
from tokenwire_workers.service.preparation import PreparationThreads
from tokenwire_workers.service.reports import PREEMPTED, report_attempt
from tokenwire_workers.text.prompting.encoder import NeedsLargerContext

Model = TypeVar("Model")
Result = TypeVar("Result")
_RETRY_INTERVAL = 0.1
_POLL_INTERVAL = 0.5  # of a claim that waits to be prepared

log = logging.getLogger(__name__)


class GenerationFailed(Exception):
    """Marks the task as failed in Flower. It holds the error's code, and no text of a request."""


class BaseAttempts(Generic[Model]):
    """This worker's claims, each from its task's arrival to its outcome."""

    def __init__(
        self,
        info: WorkerInfo,
        model: Model,
        bus: WorkerBus,
        send: Callable[[list[Task]], None],
        outage_timeout: float,
    ) -> None:
        # For the heartbeat to renew: addresses by fence, for each kind of job.
        self.claims: dict[Job, dict[str, str]] = {job: {} for job in info.slots_by_job}
        self.draining = False
        self._info = info
        self._model = model
        self._bus = bus
        self._send = send
        self._outage_timeout = outage_timeout
        self._isolation = threading.Lock()

    def _retry(self, call: Callable[[], Result]) -> Result | None:
        return persist(call, self._outage_timeout, lambda: self.draining)


class Attempts(BaseAttempts[ServedModel]):
    def __init__(self, info: WorkerInfo, model: ServedModel, *others: Any) -> None:
        super().__init__(info, model, *others)
        self._threads = PreparationThreads()
        self._errors: dict[str, str] = {}  # error codes by fence
        self._refused: dict[str, int] = {}  # by fence: tokens that came too late for the log
        self.engine = Engine(model.decoder, self._publish, model.is_sound, overlap=True)
        self.engine.start()

    def describe(self, info: WorkerInfo) -> None:
        """Bring what a heartbeat says of the decoder up to date."""
        decoder = self._model.decoder
        info.pages_used, info.pages = decoder.page_use
        info.tokens_computed, info.available = decoder.tokens_computed, decoder.available
        info.drafts_run, info.drafts_accepted = decoder.proposals_run, decoder.proposals_accepted

    def run(self, job: Job, address: str) -> dict[str, str | int]:
        if self.draining or not self._model.decoder.available:
            return {"outcome": "passed on"}  # the heartbeat gives its reservation back
        fence = secrets.token_hex(8)
        self.claims[job][fence] = address
        try:
            claim = self._retry(lambda: self._claim(job, address, fence))
            if claim is None:
                return {"outcome": "skipped"}
            began = time.time()
            summary = self._count(claim) if claim.job == "count" else self._continue(claim)
        finally:
            del self.claims[job][fence]
            code = self._errors.pop(fence, "timeout or stream_lost")
            self._refused.pop(fence, None)
            preempted = self._refill(job, address, fence)
        if preempted:
            summary["outcome"] = PREEMPTED
        report_attempt(claim, self._info.model, self._info.name, began, summary, code)
        if summary["outcome"] in ("error", "constraint_violation"):
            raise GenerationFailed(code)
        return summary

    def _claim(self, job: Job, address: str, fence: str) -> Claim | None:
        with self._threads.gate(address):
            return self._bus.claim(address, fence, lane_of(self._info.id, job), self._info.weights)

    def _refill(self, job: Job, address: str, fence: str) -> bool:
        """Have the slot given to whoever is next. Returns whether the attempt was preempted."""
        with Outage("placement"):  # the next heartbeat places too
            tasks, preempted = self._bus.place(lane_of(self._info.model, job), address, fence)
            self._send(tasks)
            return preempted
        return False

    def _count(self, claim: Claim) -> dict[str, str | int]:
        outbox = Outbox(claim)
        try:
            with reading(claim.address):
                outbox.record(prompt_tokens=self._model.count(claim))
            outbox.finish("max_length")
        except TokenwireError as error:
            outbox.fail(error)
        return {"outcome": self._publish([outbox.take()])[0]}

    def _continue(self, claim: Claim) -> dict[str, str | int]:
        outbox = Outbox(claim)  # for what must be said before there is a `Generation`
        # Those that have cost workers go one at a time up to their next token, so that another
        # death names its cause.
        with self._isolation if claim.needs_isolation else nullcontext():
            if claim.needs_isolation:
                outbox.record(on_trial=1)
                self._publish([outbox.take()])
            preparing = self._threads.submit(self._prepare, claim)
            while not wait([preparing], _POLL_INTERVAL).done:
                # It must hear of a stop, and of being preempted, like one that runs.
                update = outbox.take()
                if self.draining and preparing.cancel():
                    update["release"] = True
                (outcome,) = self._publish([update])
                if outcome != "running":
                    preparing.cancel()
                    return {"outcome": outcome}
            try:
                generation = preparing.result()
            except TokenwireError as error:
                outbox.fail(error)
                return {"outcome": self._publish([outbox.take()])[0]}
            except NeedsLargerContext as need:
                outbox.record(min_context=need.context)
                return {"outcome": self._publish([outbox.take() | {"release": True}])[0]}
            (outcome,) = self._publish([generation.take_update()])
            replayed = len(generation.token_ids)
            ending = self.engine.submit(generation) if outcome == "running" else None
            if claim.needs_isolation and ending:
                while len(generation.token_ids) == replayed and not ending.done():
                    wait([ending], _RETRY_INTERVAL)
        outcome = ending.result() if ending else outcome
        dropped = generation.outbox.take()["tokens"]  # computed while its end was on the way
        dropped += self._refused.get(claim.fence, 0)
        return {
            "outcome": outcome,
            "prompt_tokens": len(generation.prompt_ids) + generation.inherited,
            "completion_tokens": generation.new_tokens - dropped,
        }

    def _prepare(self, claim: Claim) -> Generation:
        with reading(claim.address):
            return prepare_with_pinned_options(self._model, claim)

    def _publish(self, updates: list[Update]) -> list[str]:
        for update in updates:
            if "error" in update:
                self._errors[update["fence"]] = json.loads(update["error"])["code"]
        outcomes = self._retry(lambda: self._bus.append(updates)) or ["lost"] * len(updates)
        for update, outcome in zip(updates, outcomes, strict=True):
            if outcome == "lost":
                self._refused[update["fence"]] = update["tokens"]
        return outcomes


@contextmanager
def reading(address: str) -> Iterator[None]:
    try:
        yield
    except (TokenwireError, NeedsLargerContext):
        raise
    except Exception:
        log.exception("can't be prepared", extra=about(keys.id_of(address)))
        raise TokenwireError("engine_error", "the worker failed to read the request") from None
