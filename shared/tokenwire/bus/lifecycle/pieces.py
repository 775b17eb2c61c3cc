"""Claims a piece, and carries its result to the gateway.

A piece logs no events, so its worker keeps no journal: what a failover loses is done again.
"""

from typing import NamedTuple

from pydantic_core import to_json

from tokenwire.bus.lifecycle.claim import take
from tokenwire.bus.messages import MAX_STRIKES, Task
from tokenwire.bus.server.clients import AsyncClient, BlockingClient
from tokenwire.errors import TokenwireError
from tokenwire.pieces import Piece

_FIELDS = ("strikes", "request_id", "traceparent", "attempts", "waited")


class PieceClaim(NamedTuple):
    address: str
    fence: str
    request: Piece
    needs_isolation: bool  # it may be what kills workers
    request_id: str | None
    traceparent: str | None
    attempt: int
    waited_ms: int


def claim(
    client: BlockingClient, address: str, fence: str, worker: str, weights: str
) -> PieceClaim | None:
    answer = take(client, address, fence, worker, weights, _FIELDS)
    if answer is None or not answer[1]:  # a hang-up may erase it before a large request is read
        return None
    _, request, *_, (strikes, request_id, traceparent, attempt, waited) = answer
    piece, isolated = Piece.model_validate_json(request), int(strikes or 0) >= MAX_STRIKES - 1
    return PieceClaim(
        address, fence, piece, isolated, request_id, traceparent, int(attempt), int(waited)
    )


def deliver(
    client: BlockingClient,
    claim: PieceClaim,
    lane: str,
    result: str | TokenwireError | None,
    **record: int,
) -> tuple[list[Task], str]:
    """The tasks for the free slots, and the outcome. With no `result`, the piece runs on."""
    tasks, outcome = client.run(
        "lifecycle/deliver",
        *([result] if isinstance(result, str) else []),
        address=claim.address,
        fence=claim.fence,
        lane=lane,
        record=[part for field in record.items() for part in field],
        error=isinstance(result, TokenwireError) and to_json(result.fields()).decode(),
    )
    return Task.each(tasks), outcome


async def collect(client: AsyncClient, address: str) -> str | None:
    result: str | None = await client.run("lifecycle/collect", address=address)
    return result
