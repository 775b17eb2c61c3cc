"""The one thread that owns the model. It loops: step, publish, let go of what has ended."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from queue import SimpleQueue

from tokenwire.bus.messages import Update
from tokenwire.errors import TokenwireError
from tokenwire.logs import about
from tokenwire_workers.engine.decoder import Decoder
from tokenwire_workers.engine.generation import Generation

# One that only waits has nothing to publish, but must hear of its stop.
_POLL_INTERVAL = 0.1
_IDLE_SECONDS = 0.01  # that a step waits for a check, and so an arrival may wait

log = logging.getLogger(__name__)


class Engine:
    """Steps a decoder for a batch that generations join and leave between steps."""

    def __init__(
        self,
        decoder: Decoder,
        publish: Callable[[list[Update]], list[str]],
        is_sound: Callable[[], bool] = lambda: True,
        overlap: bool = False,
    ) -> None:
        """`publish` answers each update with an outcome. All but `running` end its attempt.

        `is_sound` says, after the model has raised, whether it can still be used. With
        `overlap`, a step is published while the next is computed.
        """
        self._decoder = decoder
        self._publish = publish
        self._is_sound = is_sound
        self._publisher = ThreadPoolExecutor(1, "publisher") if overlap else None
        # One batch at most: two could swap. It gives the outcomes that end running generations.
        self._in_flight: Future[dict[Generation, str]] | None = None
        self._polled_at = 0.0
        self._inbox: SimpleQueue[tuple[Generation, Future[str]]] = SimpleQueue()
        self._running: dict[Generation, Future[str]] = {}
        # Those that run alone until their next token, each with the tokens that it had before.
        self._isolated: dict[Generation, int] = {}
        self._to_release: set[str] = set()
        self._stepping_since: float | None = None
        self._thread = threading.Thread()  # not alive, until `start`

    def start(self, select_device: Callable[[], None] = lambda: None) -> None:
        """Run on a thread of its own, for as long as the process lives."""
        self._thread = threading.Thread(
            target=self._loop, args=[select_device], name="engine", daemon=True
        )
        self._thread.start()

    def submit(self, generation: Generation) -> Future[str]:
        """The future gives the outcome that ended this attempt."""
        outcome: Future[str] = Future()
        self._inbox.put((generation, outcome))
        return outcome

    def release(self, fences: Iterable[str]) -> None:
        """From the next step on, hand the generations with these fences back to the queue."""
        self._to_release.update(fences)

    def is_healthy(self, longest_step: float) -> bool:
        since = self._stepping_since
        is_hung = since is not None and time.monotonic() - since > longest_step
        return self._thread.is_alive() and not is_hung

    def run_until_idle(self) -> None:
        """Run on the caller's thread, until all that was submitted has ended."""
        while self._running or not self._inbox.empty():
            while not self._inbox.empty():
                self._admit(*self._inbox.get())
            was_isolated = bool(self._isolated)
            self._step()
            self._await_outcomes()
            made_tokens = self._flush()
            # With no token, a step was a prompt's: long enough that a stop should spare the next.
            # One that ran alone must be cleared of its strikes before another can kill the worker.
            if was_isolated or not made_tokens or not self._running:
                self._await_outcomes()

    def _loop(self, select_device: Callable[[], None]) -> None:
        select_device()  # a new thread's GPU is the first, whatever the worker's is
        while True:
            self._admit(*self._inbox.get())
            self.run_until_idle()

    def _admit(self, generation: Generation, outcome: Future[str]) -> None:
        self._running[generation] = outcome
        if generation.claim.needs_isolation:
            self._isolate(generation)

    def _isolate(self, generation: Generation) -> None:
        """It runs alone until its next token, so that a failure is known to be its own."""
        self._isolated[generation] = len(generation.token_ids)

    def _step(self) -> None:
        alone = next((each for each in self._isolated if not each.finished), None)
        batch = [alone] if alone else [each for each in self._running if not each.finished]
        if not batch:
            checks = [each.checks.pending[0] for each in self._running if each.is_withheld]
            wait([check.verdict for check in checks], _IDLE_SECONDS, FIRST_COMPLETED)
            return
        self._stepping_since = time.monotonic()
        try:
            self._decoder.step(batch)
        except Exception as error:
            if not self._is_sound():
                raise
            self._blame(error)
        finally:
            self._stepping_since = None
        if alone and len(alone.token_ids) > self._isolated[alone]:
            del self._isolated[alone]

    def _blame(self, error: Exception) -> None:
        """All in a batch on which the model raised are suspects. A sole suspect is the cause."""
        suspects = [generation for generation in self._decoder.in_step if not generation.finished]
        ids = ",".join(generation.id for generation in suspects)
        log.error("the model failed", exc_info=error, extra=about(ids))
        for generation in suspects:
            self._decoder.forget(generation)
            if len(suspects) > 1:
                self._isolate(generation)
            else:
                reason = f"the model failed with {type(error).__name__}; see the worker's log"
                generation.fail(TokenwireError("engine_error", reason))

    def _flush(self) -> bool:
        """Have the step's events published, and say whether there are tokens among them."""
        polled = set(self._decoder.in_step)
        if time.monotonic() - self._polled_at >= _POLL_INTERVAL:
            polled, self._polled_at = set(self._running), time.monotonic()
        updates: dict[Generation, Update] = {}
        leaving: dict[Generation, Future[str]] = {}
        for generation in list(self._running):
            is_released = generation.claim.fence in self._to_release
            has_news = generation.outbox.has_news or generation.finished or generation.is_withheld
            if not (generation in polled or is_released or has_news):
                continue
            update = generation.take_update()
            if is_released:
                update["release"] = True
            if "finish" in update or "release" in update:
                leaving[generation] = self._remove(generation)  # or it would run past its end
            elif generation.is_withheld and generation not in polled:
                continue
            updates[generation] = update
        if updates and self._publisher:
            self._in_flight = self._publisher.submit(self._send, updates, leaving)
        elif updates:
            self._end(self._send(updates, leaving))
        return any(update["tokens"] for update in updates.values())

    def _send(
        self, updates: dict[Generation, Update], leaving: dict[Generation, Future[str]]
    ) -> dict[Generation, str]:
        """The task of one that has left keeps its lease until here, when its last is written."""
        ended = {}
        for generation, outcome in zip(updates, self._publish(list(updates.values())), strict=True):
            if generation in leaving:
                leaving[generation].set_result(outcome)
            elif outcome != "running":
                ended[generation] = outcome
        return ended

    def _await_outcomes(self) -> None:
        """What was computed meanwhile for one that has ended is dropped with it."""
        if self._in_flight:
            in_flight, self._in_flight = self._in_flight, None
            self._end(in_flight.result())

    def _end(self, outcomes: dict[Generation, str]) -> None:
        for generation, outcome in outcomes.items():
            self._remove(generation).set_result(outcome)

    def _remove(self, generation: Generation) -> Future[str]:
        self._decoder.forget(generation)
        generation.checks.cancel()
        self._isolated.pop(generation, None)
        self._to_release.discard(generation.claim.fence)
        return self._running.pop(generation)
