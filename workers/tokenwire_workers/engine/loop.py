"""The one thread that owns the model. It loops: step, publish, let go of what has ended."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Protocol

from tokenwire.bus.messages import Update
from tokenwire.errors import TokenwireError
from tokenwire.logs import about
from tokenwire_workers.engine.generation import Reply

log = logging.getLogger(__name__)


class Decoder(Protocol):
    """A way to make tokens. It keeps no state that it can't rebuild from a `Reply`."""

    name: str
    tokens_computed: int
    in_step: list[Reply]  # those that the last step computed for

    @property
    def page_use(self) -> tuple[int, int]:
        """Pages of the KV cache in use, and in all."""

    def step(self, replies: list[Reply]) -> None:
        """One forward pass for some or all of `replies`, which it gives their new tokens."""

    def forget(self, reply: Reply) -> None:
        """Free what it holds for a reply."""


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        publish: Callable[[list[Update]], list[str]],
        is_sound: Callable[[], bool] = lambda: True,
    ) -> None:
        """`publish` answers each update with an outcome. All but `running` end its attempt."""
        self._decoder = decoder
        self._publish = publish
        self._is_sound = is_sound
        self._inbox: SimpleQueue[tuple[Reply, Future[str]] | None] = SimpleQueue()
        self._running: dict[Reply, Future[str]] = {}
        self._suspects: dict[Reply, int] = {}  # each with the tokens it had when it became one
        self._releasing = False
        self._stepping_since: float | None = None
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
        self._thread.start()

    def submit(self, reply: Reply) -> Future[str]:
        """The future gives the outcome that ended this attempt."""
        outcome: Future[str] = Future()
        self._inbox.put((reply, outcome))
        return outcome

    def release_all(self) -> None:
        """From the next step on, hand every generation back to the queue."""
        self._releasing = True

    def is_healthy(self, longest_step: float) -> bool:
        since = self._stepping_since
        return self._thread.is_alive() and not (since and time.monotonic() - since > longest_step)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _loop(self) -> None:
        while self._admit():
            if not self._releasing:
                self._step()
            self._flush()

    def _admit(self) -> bool:
        while not self._running or not self._inbox.empty():
            if (arrival := self._inbox.get()) is None:
                return False
            reply, self._running[reply] = arrival
            if reply.claim.is_suspect:
                self._suspects[reply] = len(reply.token_ids)
        return True

    def _step(self) -> None:
        # A suspect runs alone until its next token, so that a failure is known to be its own.
        suspect = next(iter(self._suspects), None)
        self._stepping_since = time.monotonic()
        try:
            self._decoder.step([suspect] if suspect else list(self._running))
        except Exception as error:
            if not self._is_sound():
                raise
            self._blame(error)
        finally:
            self._stepping_since = None
        if suspect and len(suspect.token_ids) > self._suspects[suspect]:
            del self._suspects[suspect]

    def _blame(self, error: Exception) -> None:
        involved = [reply for reply in self._decoder.in_step if not reply.finished]
        ids = ",".join(reply.id for reply in involved)
        log.error("the model failed", exc_info=error, extra=about(ids))
        for reply in involved:
            self._decoder.forget(reply)
            if len(involved) > 1:
                self._suspects[reply] = len(reply.token_ids)
            else:
                reason = f"the model failed with {type(error).__name__}; see the worker's log"
                reply.fail(TokenwireError("engine_error", reason))

    def _flush(self) -> None:
        """Publish the step's events, and learn who was stopped before another is computed."""
        replies = list(self._running)
        updates = [reply.take_update() for reply in replies]
        if self._releasing:
            for update in updates:
                update["release"] = True
        for reply, outcome in zip(replies, self._publish(updates), strict=True):
            if outcome != "running":
                self._decoder.forget(reply)
                self._suspects.pop(reply, None)
                self._running.pop(reply).set_result(outcome)
