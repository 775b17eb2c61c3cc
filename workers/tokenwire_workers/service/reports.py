"""What an attempt leaves for the operator: a log line, and spans for it and for its wait.

A worker that is killed exports nothing, so the next to end an attempt writes its spans too.
"""

import json
import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.logs import about
from tokenwire.tracing import Attributes, end_span, start_span

log = logging.getLogger(__name__)


class _Attempt(NamedTuple):
    """The times are in milliseconds. `note_lost_attempt` in lua/lib/accounts.lua writes these."""

    number: int
    worker: str
    waited: int
    began: int
    ended: int


def report_attempt(
    claim: Claim, model: str, worker: str, began: float, summary: Mapping[str, str | int], code: str
) -> None:
    """`began` is a `time.time()`, and `code` names the error if the outcome is one."""
    line = " ".join(f"{name}={value}" for name, value in summary.items())
    log.info("%s", line, extra=about(keys.id_of(claim.address), request_id=claim.request_id))
    outcome = summary["outcome"]
    if not claim.traceparent or outcome == "lost":
        return
    lost = {each.number: each for each in map(_parse, claim.lost_attempts.splitlines())}
    number = claim.attempt - 1
    while number in lost:  # any before these were written by an attempt that ended
        _write_spans(claim, model, lost[number], {"tokenwire.outcome": "lost"}, "worker_lost")
        number -= 1
    times = (claim.waited_ms, round(began * 1000), round(time.time() * 1000))
    ends_it = outcome not in ("queued", "paused", "gave way")
    result: Attributes = {
        "tokenwire.outcome": outcome,
        # Only on the last attempt, so that a sum over spans counts each token once.
        "gen_ai.response.finish_reasons": [str(outcome)] if ends_it else None,
        "gen_ai.usage.input_tokens": summary.get("prompt_tokens") if ends_it else None,
        "gen_ai.usage.output_tokens": summary.get("completion_tokens") if ends_it else None,
    }
    error = code if outcome in ("error", "constraint_violation") else None
    _write_spans(claim, model, _Attempt(claim.attempt, worker, *times), result, error)


def _parse(line: str) -> _Attempt:
    return _Attempt(*json.loads(line))


def _write_spans(
    claim: Claim, model: str, attempt: _Attempt, result: Attributes, error: str | None
) -> None:
    request, id = claim.request, keys.id_of(claim.address)
    operation = "chat" if request.messages else "text_completion"
    if wait := start_span(claim.traceparent, "INTERNAL", "wait", attempt.began - attempt.waited):
        named: Attributes = {"tokenwire.generation": id, "tokenwire.attempt": attempt.number}
        end_span(wait, named, None, attempt.began)
    if span := start_span(claim.traceparent, "CONSUMER", f"{operation} {model}", attempt.began):
        attributes: Attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "tokenwire",
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.request.temperature": request.temperature,
            "gen_ai.request.top_p": request.top_p,
            "gen_ai.response.id": id,
            "tokenwire.attempt": attempt.number,
            "tokenwire.worker": attempt.worker,
        }
        end_span(span, {**attributes, **result}, error, attempt.ended)
