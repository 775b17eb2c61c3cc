"""What a Celery task does on a worker that embeds or reranks: claim a piece, and deliver it."""

import base64
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np

from tokenwire.bus.lifecycle.pieces import PieceClaim
from tokenwire.bus.messages import Job, Task, WorkerInfo
from tokenwire.bus.server.failures import persist
from tokenwire.bus.worker import WorkerBus
from tokenwire.errors import TokenwireError
from tokenwire.pieces import Piece, Plan
from tokenwire_workers.embedding.batcher import Batcher, passes
from tokenwire_workers.service.attempts import GenerationFailed, Result, reading
from tokenwire_workers.service.reports import report_attempt

if TYPE_CHECKING:
    from tokenwire_workers.embedding.model import Encoder


class PieceAttempts:
    """This worker's claims, each from its task's arrival to its outcome."""

    def __init__(
        self,
        info: WorkerInfo,
        encoder: "Encoder",
        bus: WorkerBus,
        send: Callable[[list[Task]], None],
        outage_timeout: float,
    ) -> None:
        self.claims: dict[Job, dict[str, str]] = {info.kind: {}}
        self.draining = False
        self._info = info
        self._encoder = encoder
        self._bus = bus
        self._send = send
        self._outage_timeout = outage_timeout
        self._isolation = threading.Lock()
        self.engine = Batcher(encoder)

    def describe(self, info: WorkerInfo) -> None:
        info.tokens_computed = self.engine.tokens_computed

    def release(self, fences: list[str]) -> None:
        """A piece is soon done, so a worker that is leaving finishes what it has."""

    def run(self, job: Job, address: str) -> dict[str, str | int]:
        if self.draining:
            return {"outcome": "passed on"}  # the heartbeat gives its reservation back
        fence, info = secrets.token_hex(8), self._info
        self.claims[job][fence] = address
        try:
            claim = self._retry(
                lambda: self._bus.claim_piece(address, fence, info.id, info.weights)
            )
            if claim is None:
                return {"outcome": "skipped"}
            began = time.time()
            result, tokens = self._attempt(claim)
            outcome = self._deliver(claim, result, prompt_tokens=tokens)
        finally:
            del self.claims[job][fence]
        code = result.code if isinstance(result, TokenwireError) else ""
        summary: dict[str, str | int] = {"outcome": outcome, "prompt_tokens": tokens}
        report_attempt(claim, info.model, info.name, began, summary, code)
        if outcome == "error":
            raise GenerationFailed(code)
        return summary

    def _attempt(self, claim: PieceClaim) -> tuple[str | TokenwireError, int]:
        # Those that have cost workers go one at a time, so that another death names its cause.
        with self._isolation if claim.needs_isolation else nullcontext():
            if claim.needs_isolation:
                self._deliver(claim, None, on_trial=1)
            try:
                with reading(claim.address):
                    return self._compute(claim.request, claim.needs_isolation)
            except TokenwireError as error:
                return error, 0

    def _compute(self, piece: Piece, alone: bool) -> tuple[str, int]:
        self._encoder.check(piece)
        rows = self._encoder.reader.read(piece)
        if piece.plan:
            cut = list(passes(rows, self._encoder.pass_tokens))
            return Plan(pieces=cut, weights=self._info.weights).model_dump_json(), 0
        values = self._encoder.shorten(self.engine.compute(rows, alone), piece.dimensions)
        if not np.isfinite(values).all():
            raise TokenwireError("engine_error", "the model's output is not finite")
        result = b" ".join(base64.b64encode(each.tobytes()) for each in values)
        return result.decode(), sum(row.length for row in rows)

    def _deliver(
        self, claim: PieceClaim, result: str | TokenwireError | None, **record: int
    ) -> str:
        answer = self._retry(lambda: self._bus.deliver(claim, self._info.model, result, **record))
        tasks, outcome = answer or ([], "lost")
        self._send(tasks)
        return outcome

    def _retry(self, call: Callable[[], Result]) -> Result | None:
        return persist(call, self._outage_timeout, lambda: self.draining)
