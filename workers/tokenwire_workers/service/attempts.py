"""What a Celery task does: claim a generation, hand it to the engine, and wait."""

import json
import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import nullcontext, suppress
from typing import TypeVar

from tokenwire.bus import keys
from tokenwire.bus.connection import FAILURES
from tokenwire.bus.messages import RESUMED_RANK, Claim, Task, Update
from tokenwire.bus.worker import WorkerBus
from tokenwire.errors import TokenwireError
from tokenwire.logs import about
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.engine.loop import Engine
from tokenwire_workers.engine.outbox import Outbox

Result = TypeVar("Result")
_RETRY_INTERVAL = 0.1

log = logging.getLogger(__name__)


class GenerationFailed(Exception):
    """Marks the task as failed in Flower. It holds the error's code, and no text of a request."""


class Attempts:
    """This worker's claims, each from its task's arrival to its outcome."""

    def __init__(
        self,
        name: str,
        model: ServedModel,
        bus: WorkerBus,
        send: Callable[[Task], None],
        outage_timeout: float,
    ) -> None:
        self.claims: dict[str, str] = {}  # addresses by fence, for the heartbeat to renew
        self.draining = False
        self._name = name
        self._model = model
        self._bus = bus
        self._send = send
        self._outage_timeout = outage_timeout
        self._isolation = threading.Lock()
        self._errors: dict[str, str] = {}  # error codes by fence
        self.engine = Engine(model.decoder, self._publish, model.is_sound)
        self.engine.start()

    def run(self, address: str) -> dict[str, str | int]:
        if self.draining:  # a task can still arrive just after SIGTERM
            self._requeue(address)
            return {"outcome": "passed on"}
        fence = secrets.token_hex(8)
        self.claims[fence] = address
        try:
            weights = self._model.fingerprint
            claim = self._retry(lambda: self._bus.claim(address, fence, self._name, weights))
            if claim is None:
                return {"outcome": "skipped"}
            summary = self._continue(claim)
        finally:
            del self.claims[fence]
            code = self._errors.pop(fence, "timeout or stream_lost")
        line = " ".join(f"{name}={value}" for name, value in summary.items())
        log.info("%s", line, extra=about(keys.id_of(address)))
        if summary["outcome"] == "queued":
            self._requeue(address)
        elif summary["outcome"] in ("error", "constraint_violation"):
            raise GenerationFailed(code)
        return summary

    def _continue(self, claim: Claim) -> dict[str, str | int]:
        outbox = Outbox(claim)  # for what must be said before there is a `Generation`
        # Those that have cost workers go one at a time up to their next token, so that another
        # death names its cause.
        with self._isolation if claim.needs_isolation else nullcontext():
            if claim.needs_isolation:
                outbox.record(on_trial=1)
                self._publish([outbox.take()])
            try:
                generation = self._prepare(claim)
            except TokenwireError as error:
                outbox.fail(error)
                (outcome,) = self._publish([outbox.take()])
                return {"outcome": outcome}
            (outcome,) = self._publish([generation.take_update()])
            replayed = len(generation.token_ids)
            ending = self.engine.submit(generation) if outcome == "running" else None
            if claim.needs_isolation and ending:
                while len(generation.token_ids) == replayed and not ending.done():
                    wait([ending], _RETRY_INTERVAL)
        return {
            "outcome": ending.result() if ending else outcome,
            "prompt_tokens": len(generation.prompt_ids),
            "completion_tokens": len(generation.token_ids),
        }

    def _prepare(self, claim: Claim) -> Generation:
        try:
            return self._model.prepare(claim)
        except TokenwireError:
            raise
        except Exception:
            log.exception("can't be prepared", extra=about(keys.id_of(claim.address)))
            raise TokenwireError("engine_error", "the worker failed to read the request") from None

    def _publish(self, updates: list[Update]) -> list[str]:
        for update in updates:
            if "error" in update:
                self._errors[update["fence"]] = json.loads(update["error"])["code"]
        outcomes = self._retry(lambda: self._bus.append(updates))
        return ["lost"] * len(updates) if outcomes is None else outcomes

    def _retry(self, call: Callable[[], Result]) -> Result | None:
        """Wait out a Redis outage. Only a worker that is line to leave gives up, with None."""
        give_up = time.monotonic() + self._outage_timeout
        while True:
            try:
                return call()
            except FAILURES:
                if self.draining and time.monotonic() > give_up:
                    return None
            time.sleep(_RETRY_INTERVAL)

    def _requeue(self, address: str) -> None:
        with suppress(Exception):  # the sweep sends what is not sent here
            self._send(Task(address, self._model.name, RESUMED_RANK))
