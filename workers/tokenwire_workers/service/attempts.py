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
from tokenwire_workers.assembly import Model
from tokenwire_workers.engine.generation import Reply, empty_update, failed
from tokenwire_workers.engine.loop import Engine

Result = TypeVar("Result")
_RETRY_INTERVAL = 0.1

log = logging.getLogger(__name__)


class GenerationFailed(Exception):
    """Marks the task as failed in Flower. It holds the error's code, and no text of a request."""


class Attempts:
    def __init__(
        self,
        name: str,
        model: Model,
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
        self._trial = threading.Lock()
        self._errors: dict[str, str] = {}  # error codes by fence
        self.engine = Engine(model.decoder, self._publish, model.hardware.is_sound)

    def run(self, address: str) -> dict[str, str | int]:
        if self.draining:  # a task can still arrive just after SIGTERM
            self._requeue(address)
            return {"outcome": "passed on"}
        fence = secrets.token_hex(8)
        self.claims[fence] = address
        try:
            weights = self._model.fingerprint
            claim = self._patiently(lambda: self._bus.claim(address, fence, self._name, weights))
            if claim is None:
                return {"outcome": "skipped"}
            summary = self._continue(claim)
        finally:
            del self.claims[fence]
            code = self._errors.pop(fence, "timeout or stream_lost")
        told = " ".join(f"{name}={value}" for name, value in summary.items())
        log.info("%s", told, extra=about(keys.id_of(address)))
        if summary["outcome"] == "queued":
            self._requeue(address)
        elif summary["outcome"] in ("error", "constraint_violation"):
            raise GenerationFailed(code)
        return summary

    def _continue(self, claim: Claim) -> dict[str, str | int]:
        # Suspects go one at a time up to their next token, so that a death names its cause.
        with self._trial if claim.is_suspect else nullcontext():
            if claim.is_suspect:
                on_trial = empty_update(claim, claim.seq)
                on_trial["record"] += ["on_trial", 1]
                self._publish([on_trial])
            try:
                reply = self._prepare(claim)
            except TokenwireError as error:
                (outcome,) = self._publish([failed(empty_update(claim, claim.seq), error)])
                return {"outcome": outcome}
            (outcome,) = self._publish([reply.take_update()])
            tokens = len(reply.token_ids)
            ending = self.engine.submit(reply) if outcome == "running" else None
            while claim.is_suspect and ending and len(reply.token_ids) == tokens:
                if wait([ending], _RETRY_INTERVAL).done:
                    break
        return {
            "outcome": ending.result() if ending else outcome,
            "prompt_tokens": len(reply.prompt_ids),
            "completion_tokens": len(reply.token_ids),
        }

    def _prepare(self, claim: Claim) -> Reply:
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
        return self._patiently(lambda: self._bus.append(updates), ["lost"] * len(updates)) or []

    def _patiently(
        self, call: Callable[[], Result], fallback: Result | None = None
    ) -> Result | None:
        """Wait out a Redis outage. Only a worker that is told to leave ever gives up."""
        give_up = time.monotonic() + self._outage_timeout
        while True:
            try:
                return call()
            except FAILURES:
                if self.draining and time.monotonic() > give_up:
                    return fallback
            time.sleep(_RETRY_INTERVAL)

    def _requeue(self, address: str) -> None:
        with suppress(Exception):  # the sweep sends what is not sent here
            self._send(Task(address, self._model.name, RESUMED_RANK))
