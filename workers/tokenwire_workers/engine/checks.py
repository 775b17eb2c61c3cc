"""Checks a finished answer or call against its whole schema, of which a grammar holds only part."""

import atexit
import json
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tokenwire.errors import TokenwireError
from tokenwire.request import Request
from tokenwire_workers.engine.threads import ThreadGroup
from tokenwire_workers.text.schemas import Json

# Of processor time. A check that needs more than the first is begun again among the slow ones.
_QUICK_SECONDS, _SLOW_SECONDS = 0.05, 2.0
_VALIDATOR = (sys.executable, "-P", "-m", "tokenwire_workers.text.constraints.validator")

Verdict = Future[TokenwireError | None]


class _Validator:
    """A process that is started when first needed, at which keys take turns."""

    def __init__(self, seconds: float, slower: "_Validator | None" = None) -> None:
        self._seconds = seconds
        self._slower = slower
        self._thread = ThreadGroup(1, "checks")
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def submit(self, key: str, what: str, text: str, schema: Json, verdict: Verdict) -> None:
        self._thread.add(key, partial(self._check, key, what, text, schema, verdict))

    def _check(self, key: str, what: str, text: str, schema: Json, verdict: Verdict) -> None:
        if verdict.cancelled():
            return
        error = None
        try:
            fault = self._ask(json.dumps([text, schema, self._seconds]))
        except (OSError, ValueError, RecursionError):
            self._stop()
            error = TokenwireError("engine_error", f"the process that checks {what} failed")
        else:
            if fault is None and self._slower:
                self._slower.submit(key, what, text, schema, verdict)
                return
            if fault != "":
                fault = fault or f"takes over {self._seconds:g} s to check against its schema"
                error = TokenwireError("constraint_violation", f"{what} {fault}")
        if verdict.set_running_or_notify_cancel():
            verdict.set_result(error)

    def _ask(self, question: str) -> Any:
        process = self._start()
        assert process.stdin
        assert process.stdout
        process.stdin.write(question + "\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline())

    def _start(self) -> subprocess.Popen[str]:
        if self._process and self._process.poll() is None:
            return self._process
        self._stop()
        # In a session of its own it outlasts Ctrl-C, as a draining worker does. It ends with stdin.
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(_VALIDATOR, text=True, start_new_session=True, **pipes)
        return self._process

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


_validator = _Validator(_QUICK_SECONDS, slower=_Validator(_SLOW_SECONDS))


class Check(NamedTuple):
    seq: int  # of the event that finished the value
    verdict: Verdict


class ReplyChecks:
    """Gathers one reply's answer and calls, and has each checked when it is finished."""

    def __init__(self, request: Request, key: str, held_tools: Collection[str]) -> None:
        """`held_tools` are checked though they are not strict."""
        self.pending: list[Check] = []
        self._key = key
        self._schema = request.json_schema
        self._tools = {
            tool.name: {"type": "object"} | (tool.parameters or {})
            for tool in request.callable_tools
            if tool.strict or tool.name in held_tools
        }
        self._answer: list[str] = []
        self._calls: list[tuple[str, list[str]]] = []
        self._closed = 0

    def add(self, delta: dict[str, Any]) -> None:
        if self._schema is not None:
            self._answer.append(delta["text"])
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                self._calls.append((call["function"]["name"], []))
            self._calls[call["index"]][1].append(call["function"]["arguments"])

    def skip_calls(self, count: int) -> None:
        """The first `count` calls are in the log, so they have passed."""
        self._closed = count

    def close_calls(self, count: int, seq: int) -> None:
        """The first `count` calls are finished."""
        for name, pieces in self._calls[self._closed : count]:
            if name in self._tools:
                self._order(f"the call to {name}", pieces, self._tools[name], seq)
        self._closed = max(self._closed, count)

    def close_reply(self, tail: dict[str, Any], seq: int) -> None:
        self.add(tail)
        self.close_calls(len(self._calls), seq)
        if self._schema is not None and (not self._calls or "".join(self._answer).strip()):
            self._order("the reply", self._answer, self._schema, seq)

    def take_failure(self, wait: bool = False) -> tuple[int, TokenwireError] | None:
        """Drop the checks that have passed. One that has failed makes the later ones idle."""
        while self.pending and (wait or self.pending[0].verdict.done()):
            seq, verdict = self.pending.pop(0)
            if error := verdict.result():
                self.cancel()
                return seq, error
        return None

    def cancel(self) -> None:
        while self.pending:
            self.pending.pop().verdict.cancel()

    def _order(self, what: str, pieces: list[str], schema: Json, seq: int) -> None:
        self.pending.append(check := Check(seq, Future()))
        _validator.submit(self._key, what, "".join(pieces), schema, check.verdict)
