"""Which cell gets what. Every gateway works out the same, whatever the order of its list."""

import hashlib
import math
from collections.abc import Mapping

from tokenwire.bus.placement.workers import Load
from tokenwire.request import Request

_LEAD_JOBS, _LEAD_SHARE = 8, 0.25  # how much busier a cell may be, for the sake of its cache
_TEMPLATE_TOKENS, _IMAGE_TOKENS = 512, 16_384  # generous guesses


def distance(topic: bytes, cell: str, weight: float = 1) -> float:
    """Weighted rendezvous hashing: a cell is the nearest for its share of all topics.

    When a cell comes or goes, only its own topics move.
    """
    drawn = int.from_bytes(hashlib.blake2b(topic + cell.encode(), digest_size=6).digest())
    return -math.log((drawn + 1) / 2**48) / weight


def in_order(conversation: bytes, loads: Mapping[str, Load]) -> list[str]:
    """The cells' names, nearest first, except that a full or a much busier cell comes later."""
    least = min(load.jobs / load.slots for load in loads.values())

    def rank(cell: str) -> tuple[bool, bool, float]:
        slots, jobs = loads[cell].slots, loads[cell].jobs
        is_much_busier = jobs - least * slots > max(_LEAD_JOBS, _LEAD_SHARE * slots)
        return jobs >= slots and least < 1, is_much_busier, distance(conversation, cell, slots)

    return sorted(loads, key=rank)


def most_tokens(request: Request | None) -> float:
    """The context that will do for a job. A gateway has no tokenizer, but a token has a byte."""
    if request is None or request.continue_from:
        return math.inf
    size = len(request.model_dump_json(include={"prompt", "messages", "tools"}).encode())
    return size + _TEMPLATE_TOKENS + _IMAGE_TOKENS * len(request.images) + (request.max_tokens or 0)
