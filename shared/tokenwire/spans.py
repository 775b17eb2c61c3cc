"""A generation's spans: one for each wait, and one for each attempt."""

from typing import NamedTuple

from tokenwire.request import Request
from tokenwire.tracing import Attributes, end_span, start_span


class Turn(NamedTuple):
    """A wait, and the attempt that followed if there is a `worker`. Times are in milliseconds."""

    traceparent: str
    id: str
    model: str
    number: int
    waited: int
    began: int
    ended: int
    worker: str | None = None


def request_attributes(request: Request) -> Attributes:
    return {
        "gen_ai.operation.name": "chat" if request.messages else "text_completion",
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.temperature": request.temperature,
        "gen_ai.request.top_p": request.top_p,
    }


def write_spans(turn: Turn, attributes: Attributes, error: str | None) -> None:
    """`attributes` are the attempt's: those of its request, and its result."""
    if wait := start_span(turn.traceparent, "INTERNAL", "wait", turn.began - turn.waited):
        named: Attributes = {"tokenwire.generation": turn.id, "tokenwire.attempt": turn.number}
        end_span(wait, named, None, turn.began)
    name = f"{attributes['gen_ai.operation.name']} {turn.model}"
    if turn.worker and (span := start_span(turn.traceparent, "CONSUMER", name, turn.began)):
        common: Attributes = {
            "gen_ai.provider.name": "tokenwire",
            "gen_ai.request.model": turn.model,
            "gen_ai.response.id": turn.id,
            "tokenwire.attempt": turn.number,
            "tokenwire.worker": turn.worker,
        }
        end_span(span, {**common, **attributes}, error, turn.ended)
