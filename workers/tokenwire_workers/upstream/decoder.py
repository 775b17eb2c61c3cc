"""Decoding by another server. A step reads: take what came, and give each reply its turn."""

import logging
import math
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import monotonic, sleep, thread_time
from typing import Any

from tokenwire.errors import TokenwireError
from tokenwire.logs import about
from tokenwire.request import Request
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.engine.masks import MaskThreads
from tokenwire_workers.text.constraints.constraint import Choices
from tokenwire_workers.text.lineage import Lineage
from tokenwire_workers.upstream.client import News, UpstreamClient
from tokenwire_workers.upstream.continuation import Continuation, sampling_of
from tokenwire_workers.upstream.http import ContextFull, EngineFailure
from tokenwire_workers.upstream.server import Output

# How long a step waits for a token: the longest that an arrival or a stop goes unnoticed.
_WAIT_SECONDS = 0.02
# A stop is read between steps, so these bound what follows it, and what other replies wait for.
_TOKENS_PER_TURN = 4
_STEP_SECONDS = 0.02  # of CPU: on a busy machine, shorter steps would only add to its load
# A server sends a step's tokens one by one. To publish each few as they come would cost more than
# the tokens do, so a step waits for the rest while they keep coming, for so many short pauses.
_PAUSE_SECONDS, _MOST_PAUSES = 0.001, 8
_MOST_FAILURES = 3  # of one generation's calls in a row, on an engine that is otherwise well
_HEADROOM = 16  # tokens of a shared context, for what the engine has run ahead or proposed

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _State:
    """What the decoder holds for one generation."""

    continuation: Continuation
    call: Future[None] | None = None
    calls: int = 0  # that have ended, so that what an aborted one still sends can be told apart
    progress_at_call: object = None
    failures: int = 0
    inbox: deque[News] = field(default_factory=deque)  # of its call
    choices: Future[Choices] | None = None  # the last that were ordered
    has_room: bool = True
    turn_at: float = 0

    @property
    def awaits_server(self) -> bool:
        return bool(self.call) and not (self.inbox or self.continuation.has_tokens)


class UpstreamDecoder:
    """Keeps a call open on the server for each generation, and passes on the tokens that come."""

    def __init__(self, client: UpstreamClient, defaults: dict[str, Any]) -> None:
        self.name = client.server.name
        self.tokens_computed = self.proposals_run = self.proposals_accepted = 0
        self.in_step: list[Generation] = []
        self._client = client
        self._defaults = defaults
        self._states: dict[Generation, _State] = {}
        self._masks = MaskThreads()
        # None only wakes a step that waits.
        self._news: SimpleQueue[tuple[_State, int, News] | None] = SimpleQueue()
        self._room = math.inf  # for the tokens of all calls, until they prove to share a context
        self._failure = ""  # the one that was logged last

    @property
    def available(self) -> bool:
        return self._client.available

    @property
    def page_use(self) -> tuple[int, int]:
        return 0, 0  # the cache is the server's

    def check(self, request: Request) -> None:
        self._client.server.check(request)

    def restore_counters(self, generation: Generation) -> None:
        """It keeps none. The engine's own, of draws and penalties, begin anew with each call."""
        earlier = Lineage.inherited_by(generation.claim)
        if earlier and generation.inherited and not generation.claim.events:
            is_fork = earlier.seed != generation.request.seed
            self._client.server.check_inheritance(sampling_of(generation, self._defaults), is_fork)

    def step(self, generations: list[Generation]) -> None:
        self.in_step = generations  # all are suspects, should this raise
        for set_aside in self._states.keys() - generations:  # while another must run alone
            self.forget(set_aside)
        for generation in generations:
            if generation not in self._states:
                self._states[generation] = _State(Continuation(generation, self._defaults))
                self._news.put(None)
        self._receive()
        if self._room < math.inf:
            self._share_room()
        due = [state for state in self._states.values() if not state.awaits_server]
        deadline, changed = thread_time() + _STEP_SECONDS, []
        for state in sorted(due, key=lambda state: state.turn_at):
            generation, state.turn_at = state.continuation.generation, monotonic()
            seq = generation.outbox.seq
            if self._take_turn(state):
                self._news.put(None)
            if generation.outbox.seq != seq or generation.finished:
                changed.append(generation)
            if thread_time() > deadline:
                self._news.put(None)
                break
        self.in_step = changed

    def forget(self, generation: Generation) -> None:
        generation.cancel_choices()
        if state := self._states.pop(generation, None):
            self._end_call(state)

    def _receive(self) -> None:
        try:
            first = self._news.get(timeout=_WAIT_SECONDS)
        except Empty:
            return
        counted = 0
        for _ in range(_MOST_PAUSES if first else 0):
            before, counted = counted, 1 + self._news.qsize()
            if counted == before or counted >= len(self._states):
                break
            sleep(_PAUSE_SECONDS)
        others = [self._news.get() for _ in range(self._news.qsize())]
        for state, number, news in filter(None, [first, *others]):
            if number == state.calls:
                state.inbox.append(news)

    def _share_room(self) -> None:
        """Where room is short, the oldest run. One always does."""
        room = self._room
        for older, (generation, state) in enumerate(self._states.items()):
            room -= len(generation.prompt_ids) + len(generation.token_ids) + _HEADROOM
            state.has_room = not older or room >= 0
            if not state.has_room:
                self._end_call(state)

    def _take_turn(self, state: _State) -> bool:
        """Add a few tokens, or make a call. Returns whether it has more to do at once."""
        continuation = state.continuation
        for _ in range(_TOKENS_PER_TURN):
            if state.awaits_server:
                return False
            if state.inbox and not continuation.has_tokens:
                self._take(state, state.inbox.popleft())
            if continuation.generation.finished:
                return False
            if continuation.has_tokens:
                if continuation.checks_by_mask and not self._has_mask(state):
                    return False
                if not continuation.add_token() and state.call:
                    self._settle(state, None)
            elif not state.inbox:
                may_call = not state.call and state.has_room and self.available
                if not (may_call and self._has_mask(state)):
                    return False
                self._call(state)
        return True

    def _has_mask(self, state: _State) -> bool:
        """Whether the next token's mask is there, or none is needed. Orders it otherwise."""
        choices = state.continuation.generation.order_choices(self._masks)
        if choices and choices is not state.choices:
            choices.add_done_callback(lambda _: self._news.put(None))
        state.choices = choices
        return not choices or choices.done()

    def _call(self, state: _State) -> None:
        generation, server = state.continuation.generation, self._client.server
        choices = state.choices
        forced = choices.result().forced if choices and not choices.exception() else []
        if call := state.continuation.next_call(forced):
            ask = server.score_prompt if generation.needs_prompt_scores else server.stream
            number, state.progress_at_call = state.calls, state.continuation.progress
            state.call = self._client.start(
                ask(call), lambda news: self._news.put((state, number, news))
            )

    def _take(self, state: _State, news: News) -> None:
        if isinstance(news, Output):
            self.tokens_computed += len(news.tokens)
            state.continuation.take(news)
        else:
            self._settle(state, news)

    def _settle(self, state: _State, news: News) -> None:
        """End a call, and count it as failed if it was of no use."""
        self._end_call(state)
        if isinstance(news, EngineFailure) and self.available:  # else the client has logged why
            self._note_failure(state, news)
        if isinstance(news, TokenwireError):
            state.continuation.generation.fail(news)
        elif state.continuation.progress != state.progress_at_call:
            state.failures = 0
        elif self.available:  # else the worker hands the generation back
            self._count_failure(state, news)

    def _note_failure(self, state: _State, failure: EngineFailure) -> None:
        """A further call hides it from the client, so only the log can tell why a reply is slow."""
        if isinstance(failure, ContextFull):
            self._room = self._client.description.context
        if str(failure) != self._failure:
            self._failure = str(failure)
            id = state.continuation.generation.id
            log.warning("a call failed: the upstream engine %s", failure, extra=about(id))

    def _count_failure(self, state: _State, news: News) -> None:
        generation = state.continuation.generation
        state.failures += 1
        if state.failures >= _MOST_FAILURES:
            cause = news if isinstance(news, EngineFailure) else "gives no token that can be used"
            log.error("the upstream engine %s", cause, extra=about(generation.id))
            reason = "the upstream engine keeps failing on this request; see the worker's log"
            generation.fail(TokenwireError("engine_error", reason))

    def _end_call(self, state: _State) -> None:
        if state.call:
            state.call.cancel()
            state.call, state.calls = None, state.calls + 1
            state.inbox.clear()
            state.continuation.end_call()
