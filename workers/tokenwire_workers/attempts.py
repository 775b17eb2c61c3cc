"""What a Celery task does: claim a generation, hand it to the engine, and wait."""

import json
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tokenwire.bus import keys
from tokenwire.bus.connection import FAILURES
from tokenwire.bus.messages import RESUMED_RANK, Claim, Task, Update
from tokenwire.bus.writer import Writer
from tokenwire.errors import TokenwireError
from tokenwire.logs import about
from tokenwire_workers.engine import Engine
from tokenwire_workers.model import Model
from tokenwire_workers.reply import empty_update, failed

Result = TypeVar("Result")
_RETRY_INTERVAL = 0.1

log = logging.getLogger(__name__)


class GenerationFailed(Exception):
    """Marks the task as failed in Flower. It holds the error's code, and no text of a request."""


class Attempts:
    def __init__(self, name: str, model: Model, bus: Writer, send: Callable[[Task], None]) -> None:
        self.claims: dict[str, str] = {}  # addresses by fence, for the heartbeat to renew
        self.draining = False
        self._name = name
        self._model = model
        self._bus = bus
        self._send = send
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
        try:
            reply = self._model.prepare(claim)
        except Exception as error:
            if not isinstance(error, TokenwireError):
                log.exception("can't be prepared", extra=about(keys.id_of(claim.address)))
                error = TokenwireError("engine_error", "the worker failed to read the request")
            return {"outcome": self._publish([failed(empty_update(claim, claim.seq), error)])[0]}
        (outcome,) = self._publish([reply.take_update()])
        if outcome == "running":
            outcome = self.engine.submit(reply).result()
        return {
            "outcome": outcome,
            "prompt_tokens": len(reply.prompt_ids),
            "completion_tokens": len(reply.token_ids),
        }

    def _publish(self, updates: list[Update]) -> list[str]:
        for update in updates:
            if "error" in update:
                self._errors[update["fence"]] = json.loads(update["error"])["code"]
        return self._patiently(lambda: self._bus.append(updates), ["lost"] * len(updates)) or []

    def _patiently(
        self, call: Callable[[], Result], fallback: Result | None = None
    ) -> Result | None:
        """Wait out a Redis outage. A worker that is told to leave doesn't: its leases lapse."""
        while True:
            try:
                return call()
            except FAILURES:
                if self.draining:
                    return fallback
            time.sleep(_RETRY_INTERVAL)

    def _requeue(self, address: str) -> None:
        with suppress(Exception):  # the sweep sends what is not sent here
            self._send(Task(address, self._model.name, RESUMED_RANK))
