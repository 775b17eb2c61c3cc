"""Parts llama-server's prefix cache by key.

The server has no salt for its cache, but a call can name its slot and refuse what that holds.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from tokenwire.bus import keys
from tokenwire_workers.upstream.server import UpstreamCall

_NO_KEY = ("", keys.tenant_of(keys.address("", "")))  # the worker's own, and an open gateway's


@dataclass(eq=False)
class Slot:
    """What one of the server's slots was last given."""

    id: int | None  # None leaves the choice to the server
    tenant: str | None = None
    reply: str | None = None
    token_ids: list[int] = field(default_factory=list)  # that it is known to hold for that tenant
    calls: int = 0
    used_at: float = 0

    def shared_with(self, call: UpstreamCall) -> int:
        """How many of a call's first tokens it holds from the same key."""
        if call.tenant != self.tenant:
            return 0
        count = min(len(self.token_ids), len(call.token_ids))
        same = np.equal(self.token_ids[:count], call.token_ids[:count])
        return count if same.all() else int(same.argmin())

    def holds(self, call: UpstreamCall, token_ids: list[int]) -> None:
        """The server has said so. A call that is merely sent may be dropped before it runs."""
        if call.tenant == self.tenant:
            self.token_ids = token_ids


class Slots:
    """Chooses each call's slot. Used on the link's thread only."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._has_keys = False

    def resize(self, count: int) -> None:
        if count != len(self._slots):
            self._slots = [Slot(id) for id in range(count)]

    @contextmanager
    def take(self, call: UpstreamCall) -> Iterator[tuple[Slot, UpstreamCall]]:
        """A slot, and the call as it is to be made there."""
        self._has_keys |= call.tenant not in _NO_KEY
        if not self._has_keys:  # the server then chooses, among more prompts than its slots hold
            yield Slot(None), call
            return
        slot = self._choose(call)
        reusable = slot.shared_with(call)
        slot.token_ids = slot.token_ids[:reusable]
        slot.tenant, slot.reply = call.tenant, call.reply
        slot.calls += 1
        try:
            yield slot, replace(call, slot=slot.id, reusable=reusable)
        finally:
            slot.calls -= 1
            slot.used_at = time.monotonic()

    def _choose(self, call: UpstreamCall) -> Slot:
        for slot in self._slots:
            if slot.reply == call.reply:  # even if the reply's last call is still being closed
                return slot
        fewest = min(slot.calls for slot in self._slots)
        free = {slot: slot.shared_with(call) for slot in self._slots if slot.calls == fewest}
        nearest = max(free, key=free.__getitem__)
        # A template's first tokens are not worth another chat's cache.
        if 2 * free[nearest] > min(len(nearest.token_ids), len(call.token_ids)):
            return nearest
        return min(free, key=lambda slot: slot.used_at)
