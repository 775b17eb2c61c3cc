"""Where requests are prepared, so that a key's costly ones delay nobody else.

Preparing is mostly Python. Every thread that does it takes the GIL from the engine and the
heartbeat in turn, so a full batch of them at once would stall streams and let leases lapse.
"""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.engine.generation import Generation

Cost = Literal["small", "grammar", "large"]

# For each key. Compiling a grammar lets go of the GIL.
_THREADS: dict[Cost, int] = {"small": 2, "grammar": 2, "large": 1}
_CLAIMS_AT_ONCE = 2  # for each key: a claim parses the request and the log
_LARGE_BYTES = 2**15
_LARGE_EVENTS = 1000


class PreparationThreads:
    """Gives each key a few threads, on which its small requests don't wait for its large ones."""

    def __init__(self) -> None:
        self._gates: dict[str, threading.Semaphore] = {}
        self._threads: dict[tuple[str, Cost], ThreadPoolExecutor] = {}

    def gate(self, address: str) -> threading.Semaphore:
        """To be held while claiming."""
        gate = threading.Semaphore(_CLAIMS_AT_ONCE)
        return self._gates.setdefault(keys.tenant_of(address), gate)

    def submit(self, prepare: Callable[[Claim], Generation], claim: Claim) -> Future[Generation]:
        with self.gate(claim.address):
            cost = _cost_of(claim)
        threads = ThreadPoolExecutor(_THREADS[cost], "prepare")  # it starts none until it is used
        threads = self._threads.setdefault((keys.tenant_of(claim.address), cost), threads)
        return threads.submit(prepare, claim)


def prepare_with_pinned_options(model: ServedModel, claim: Claim) -> Generation:
    """A reply's first worker pins the options that were left to it, so that others go on alike."""
    own = model.metadata.sampling_defaults
    unlike = {name: value for name, value in claim.pinned_options.items() if value != own.get(name)}
    generation = model.prepare(replace(claim, request=claim.request.model_copy(update=unlike)))
    if not claim.pinned_options and not generation.finished:
        pinned = {name: own[name] for name in own if getattr(claim.request, name) is None}
        generation.outbox.record(
            terms=json.dumps(pinned | {"max_tokens": generation.max_tokens - generation.inherited}),
            context=len(generation.prompt_ids) + generation.max_tokens,
            config=model.metadata.config_digest,
        )
    return generation


def _cost_of(claim: Claim) -> Cost:
    request = claim.request
    size = len(request.model_dump_json(exclude_defaults=True))
    if size > _LARGE_BYTES or len(claim.events) > _LARGE_EVENTS or request.images:
        return "large"
    return "grammar" if request.needs_grammar else "small"
