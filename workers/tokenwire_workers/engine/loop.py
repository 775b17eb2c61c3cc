"""The one thread that owns the model. It loops: step, publish, let go of what has ended."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue

from tokenwire.bus.messages import Update
from tokenwire.errors import TokenwireError
from tokenwire.logs import about
from tokenwire_workers.engine.decoder import Decoder
from tokenwire_workers.engine.generation import Generation

log = logging.getLogger(__name__)


class Engine:
    """Steps a decoder for a batch that generations join and leave between steps."""

    def __init__(
        self,
        decoder: Decoder,
        publish: Callable[[list[Update]], list[str]],
        is_sound: Callable[[], bool] = lambda: True,
    ) -> None:
        """`publish` answers each update with an outcome. All but `running` end its attempt.

        `is_sound` says, after the model has raised, whether it can still be used.
        """
        self._decoder = decoder
        self._publish = publish
        self._is_sound = is_sound
        self._inbox: SimpleQueue[tuple[Generation, Future[str]]] = SimpleQueue()
        self._running: dict[Generation, Future[str]] = {}
        # Those that run alone until their next token, each with the tokens that it had before.
        self._isolated: dict[Generation, int] = {}
        self._releasing = False
        self._to_release: set[str] = set()
        self._stepping_since: float | None = None
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)

    def start(self) -> None:
        """Run on a thread of its own, for as long as the process lives."""
        self._thread.start()

    def submit(self, generation: Generation) -> Future[str]:
        """The future gives the outcome that ended this attempt."""
        outcome: Future[str] = Future()
        self._inbox.put((generation, outcome))
        return outcome

    def release_all(self) -> None:
        """From the next step on, hand every generation back to the queue."""
        self._releasing = True

    def release(self, fences: Iterable[str]) -> None:
        """From the next step on, hand the generations with these fences back to the queue."""
        self._to_release = self._to_release | set(fences)

    def is_healthy(self, longest_step: float) -> bool:
        since = self._stepping_since
        is_hung = since is not None and time.monotonic() - since > longest_step
        return self._thread.is_alive() and not is_hung

    def run_until_idle(self) -> None:
        """Run on the caller's thread, until all that was submitted has ended."""
        while self._running or not self._inbox.empty():
            while not self._inbox.empty():
                self._admit(*self._inbox.get())
            if not self._releasing:
                self._step()
            self._flush()

    def _loop(self) -> None:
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
        alone = next(iter(self._isolated), None)
        self._stepping_since = time.monotonic()
        try:
            self._decoder.step([alone] if alone else list(self._running))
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

    def _flush(self) -> None:
        """Publish the step's events, and learn who was stopped before another is computed."""
        generations = list(self._running)
        updates = [generation.take_update() for generation in generations]
        for update in updates:
            if self._releasing or update["fence"] in self._to_release:
                update["release"] = True
        for generation, outcome in zip(generations, self._publish(updates), strict=True):
            if outcome != "running":
                self._decoder.forget(generation)
                self._isolated.pop(generation, None)
                self._running.pop(generation).set_result(outcome)
