"""A task on a worker that embeds or reranks: compute a piece, and deliver it."""

import base64
from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np

from tokenwire.bus.lifecycle.pieces import PieceClaim
from tokenwire.errors import TokenwireError
from tokenwire.jobs import Job
from tokenwire.pieces import Piece, Plan
from tokenwire_workers.embedding.batcher import Batcher, passes
from tokenwire_workers.service.attempts import Attempts, Summary, reading

if TYPE_CHECKING:
    from tokenwire_workers.embedding.model import Encoder


class PieceAttempts(Attempts[PieceClaim]):
    model: "Encoder"
    engine: Batcher

    def __post_init__(self) -> None:
        super().__post_init__()
        self.engine = Batcher(self.model)

    def update_info(self) -> None:
        self.info.tokens_computed = self.engine.tokens_computed

    def _claim(self, job: Job, address: str, fence: str) -> PieceClaim | None:
        return self.bus.claim_piece(address, fence, self.info.id, self.info.weights)

    def _attempt(self, claim: PieceClaim) -> Summary:
        result: str | TokenwireError
        with self._isolation if claim.needs_isolation else nullcontext():
            if claim.needs_isolation:
                self._deliver(claim, None, on_trial=1)
            try:
                with reading(claim.address):
                    result, tokens = self._compute(claim.request, claim.needs_isolation)
            except TokenwireError as error:
                result, tokens = error, 0
                self._errors[claim.fence] = error.code
        outcome = self._deliver(claim, result, prompt_tokens=tokens)
        return {"outcome": outcome, "prompt_tokens": tokens}

    def _compute(self, piece: Piece, alone: bool) -> tuple[str, int]:
        self.model.check(piece)
        rows = self.model.reader.read(piece)
        if piece.plan:
            cut = list(passes(rows, self.model.pass_tokens))
            return Plan(pieces=cut, weights=self.info.weights).model_dump_json(), 0
        values = self.model.shorten(self.engine.compute(rows, alone), piece.dimensions)
        if not np.isfinite(values).all():
            raise TokenwireError("engine_error", "the model's output is not finite")
        result = b" ".join(base64.b64encode(each.tobytes()) for each in values)
        return result.decode(), sum(row.length for row in rows)

    def _deliver(
        self, claim: PieceClaim, result: str | TokenwireError | None, **record: int
    ) -> str:
        answer = self._retry(lambda: self.bus.deliver(claim, self.info.model, result, **record))
        tasks, outcome = answer or ([], "lost")
        self.send(tasks)
        return outcome
