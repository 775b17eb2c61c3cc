"""Shares the gateway out among keys, so that one that asks for much mostly delays itself."""

import asyncio
import time
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager, nullcontext
from itertools import islice
from typing import Literal
from weakref import WeakValueDictionary

from tokenwire_gateway.access.calls import current_call

PLACES_PER_KEY = 8  # half of the calls that a gateway makes to Redis at once
PLACES_PER_USER = 4
_TURN_SECONDS = 0.01
_REST = 0.5  # of the length of a turn that ran out
_CALLS_PER_TURN = 64

_lines: dict[Hashable, "_Line"] = {}
_places: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()


async def take_turn() -> None:
    """Call before work that holds the event loop. It waits if the key's turn has run out."""
    key, user = _party()
    line = _lines.get(key)
    if line is None or line.turns.done():
        _lines[key] = _Line()
    elif not (line.began and line.has_time()):  # only a call that has waited may begin a turn
        await line.wait(user)


@asynccontextmanager
async def place_for(
    work: Literal["body", "read", "page"], redis: Hashable = None
) -> AsyncIterator[None]:
    """Hold one of a key's few places for work that takes memory, or connections to Redis.

    Each `redis` has its own, so that one that is frozen holds up no other.
    """
    key, user = _party()
    own = _places.setdefault((work, redis, key, user), asyncio.Semaphore(PLACES_PER_USER))
    shared = _places.setdefault((work, redis, key), asyncio.Semaphore(PLACES_PER_KEY))
    async with own if user else nullcontext(), shared:
        yield


def _party() -> tuple[Hashable, str | None]:
    """Those without a key count as one, and so do all probes."""
    call = current_call.get()
    return ((call.key, call.routine), call.subject) if call else (None, None)


class _Line:
    """One key's calls that wait for a turn. Its end users alternate."""

    def __init__(self) -> None:
        self.waiting: dict[str | None, dict[asyncio.Event, None]] = {}  # oldest first
        self.began: float | None = time.perf_counter()  # None until a turn's first call
        self.turns = asyncio.create_task(self._give_turns())

    def has_time(self) -> bool:
        self.began = self.began or time.perf_counter()
        return time.perf_counter() - self.began < _TURN_SECONDS

    async def wait(self, user: str | None) -> None:
        called = asyncio.Event()
        self.waiting.setdefault(user, {})[called] = None
        try:
            while await called.wait() and not self.has_time():
                called.clear()
        finally:
            calls = self.waiting.pop(user)
            del calls[called]
            if calls:
                self.waiting[user] = calls  # behind the other users

    async def _give_turns(self) -> None:
        while True:
            if self.began and not self.has_time():
                await asyncio.sleep(_REST * (time.perf_counter() - self.began))
            if not self.waiting:
                return
            self.began = None
            for calls in islice(self.waiting.values(), _CALLS_PER_TURN):
                for called in islice(calls, _CALLS_PER_TURN // len(self.waiting) or 1):
                    called.set()
            await asyncio.sleep(0)
