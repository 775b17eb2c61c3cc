"""What an attempt leaves for the operator: a log line, and spans for it and for its wait."""

import logging
import time
from collections.abc import Mapping

from tokenwire.bus import keys
from tokenwire.bus.lifecycle.pieces import PieceClaim
from tokenwire.bus.messages import Claim
from tokenwire.logs import about
from tokenwire.spans import Turn, request_attributes, write_spans
from tokenwire.tracing import Attributes

PREEMPTED = "gave way"  # the outcome's name in log lines and spans, which operators search for

log = logging.getLogger(__name__)


def report_attempt(
    claim: Claim | PieceClaim,
    model: str,
    worker: str,
    began: float,
    summary: Mapping[str, str | int],
    code: str,
) -> None:
    """`began` is a `time.time()`, and `code` names the error if the outcome is one."""
    id, outcome = keys.id_of(claim.address), summary["outcome"]
    line = " ".join(f"{name}={value}" for name, value in summary.items())
    log.info("%s", line, extra=about(id, request_id=claim.request_id))
    # A gateway writes the spans of a lost attempt, since its worker is usually dead.
    if not claim.traceparent or outcome == "lost":
        return
    ends_it = outcome not in ("queued", "paused", PREEMPTED)
    attributes: Attributes = {
        **(
            request_attributes(claim.request)
            if isinstance(claim, Claim)
            else claim.request.attributes
        ),
        "tokenwire.outcome": outcome,
        # Only on the last attempt, so that a sum over spans counts each token once.
        "gen_ai.response.finish_reasons": [str(outcome)] if ends_it else None,
        "gen_ai.usage.input_tokens": summary.get("prompt_tokens") if ends_it else None,
        "gen_ai.usage.output_tokens": summary.get("completion_tokens") if ends_it else None,
    }
    times = (claim.waited_ms, round(began * 1000), round(time.time() * 1000))
    turn = Turn(claim.traceparent, id, model, claim.attempt, *times, worker)
    write_spans(turn, attributes, code if outcome in ("error", "constraint_violation") else None)
