"""What a Celery task does on a worker that embeds or reranks: claim a piece, and deliver it."""

import base64
import secrets
import time
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenwire.bus.lifecycle.pieces import PieceClaim
from tokenwire.bus.messages import WorkerInfo
from tokenwire.errors import TokenwireError
from tokenwire.jobs import Job
from tokenwire.pieces import Piece, Plan
from tokenwire_workers.embedding.batcher import Batcher, passes
from tokenwire_workers.service.attempts import BaseAttempts, GenerationFailed, reading
from tokenwire_workers.service.reports import report_attempt

if TYPE_CHECKING:
    from tokenwire_workers.embedding.model import Encoder


class PieceAttempts(BaseAttempts["Encoder"]):
    def __init__(self, info: WorkerInfo, model: "Encoder", *others: Any) -> None:
        super().__init__(info, model, *others)
        self.engine = Batcher(model)

    def describe(self, info: WorkerInfo) -> None:
        info.tokens_computed = self.engine.tokens_computed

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
        self._model.check(piece)
        rows = self._model.reader.read(piece)
        if piece.plan:
            cut = list(passes(rows, self._model.pass_tokens))
            return Plan(pieces=cut, weights=self._info.weights).model_dump_json(), 0
        values = self._model.shorten(self.engine.compute(rows, alone), piece.dimensions)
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
