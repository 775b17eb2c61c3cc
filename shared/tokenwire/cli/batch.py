"""`tokenwire batch`: sends a file of requests as fast as the pool takes them."""

import sys
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import BinaryIO

from tokenwire.cli import batch_files
from tokenwire.cli.batch_calls import Answer, Call
from tokenwire.cli.batch_files import Line
from tokenwire.cli.remote import fetch
from tokenwire.cli.report import printable
from tokenwire.errors import SetupError, TokenwireError
from tokenwire.settings import ClientSettings

MOST_AT_ONCE = 512  # each is a socket and a thread
_SPARE = 1.25  # requests for each slot, so that one is waiting when a slot comes free
_STATUS_SECONDS = 2
_LONGEST_WAIT = 60  # a budget may be raised before it resets
_LOG_SECONDS = 30  # between lines of progress, where they can't be redrawn


def run(settings: ClientSettings, source: Path, target: Path, subject: str, most: int) -> None:
    try:
        with source.open("rb") as requests:
            lines = batch_files.check_requests(requests)
            with target.open("a+b") as results:
                failed = _Batch(settings, subject, most, requests, results).run(lines)
    except OSError as error:
        raise SetupError(f"{error.filename or target}: {error.strerror}") from None
    if failed:
        sys.exit(f"tokenwire: {failed} failed; to try those again, delete their lines in {target}")


class _Batch:
    """Keeps the pool's slots full, and writes each result as it comes."""

    def __init__(
        self, settings: ClientSettings, subject: str, most: int, source: BinaryIO, target: BinaryIO
    ) -> None:
        self._settings, self._subject, self._most = settings, subject, most
        self._source, self._target = source, target
        self._answers: SimpleQueue[tuple[Line, str, Answer]] = SimpleQueue()
        self._served: set[str] = set()  # the models that the pool has had
        self._answered: set[str] = set()  # the names that have worked, aliases among them
        self._open, self._room = 0, 1
        self._next_send = self._next_status = 0.0

    def run(self, lines: list[Line]) -> int:
        """Returns how many results are errors."""
        statuses = dict(batch_files.take_over_results(self._target))
        self._unsent = deque(line for line in lines if line.custom_id not in statuses)
        earlier = [statuses[line.custom_id] for line in lines if line.custom_id in statuses]
        self._progress = _Progress(len(lines), earlier)
        try:
            while self._unsent or self._open:
                self._send()
                with suppress(Empty):
                    self._take(*self._answers.get(timeout=0.25))
                    while True:
                        self._take(*self._answers.get_nowait())
                self._progress.show()
        finally:
            self._progress.show(last=True)
        return self._progress.failed

    def _send(self) -> None:
        if time.monotonic() < self._next_send:
            return
        if time.monotonic() > self._next_status:
            self._read_status()
        while self._unsent and self._open < self._room and self._answers.empty():
            line = self._unsent.popleft()
            request = batch_files.read_request(self._source, line)
            call = Call(self._settings, self._subject, request["url"], request["body"])
            self._open += 1
            Thread(target=self._await, args=(line, call), daemon=True).start()

    def _read_status(self) -> None:
        try:
            pool = fetch(self._settings, "/v1/status")
            slots = sum(worker["slots"] for worker in pool["workers"])
            self._room = min(self._most, int(slots * _SPARE) + 1)
            self._served.update(model["model"] for model in pool["models"])
        except TokenwireError as error:
            if error.code != "unavailable":
                raise
        self._next_status = time.monotonic() + _STATUS_SECONDS

    def _await(self, line: Line, call: Call) -> None:
        self._answers.put((line, call.model, call.answer()))

    def _take(self, line: Line, model: str, answer: Answer) -> None:
        self._open -= 1
        message = answer.error.get("message", "")
        if answer.status == 401:
            raise TokenwireError("unauthorized", message)
        is_away = message.startswith("model:") and self._is_away(model, answer)
        if answer.is_worth_retrying or is_away:
            self._unsent.append(line)  # at the back, where it holds up no other
            self._room = max(1, self._open)
            self._next_send = time.monotonic() + min(answer.retry_after, _LONGEST_WAIT)
            self._progress.waiting = message
            return
        batch_files.add_result(self._target, line, answer.status, answer.request_id, answer.body)
        self._progress.advance(line, answer.status, message)
        self._next_send = 0  # its end may be what a refused one was waiting for
        if answer.status == 200:
            self._answered.add(model)

    def _is_away(self, model: str, answer: Answer) -> bool:
        """An alias goes with its workers, and is then a name outside the key's `models`."""
        if answer.status == 403:
            return model in self._answered - self._served
        return answer.status == 404 and model in self._answered | self._served


class _Progress:
    """A line on standard error."""

    def __init__(self, total: int, earlier: list[int]) -> None:
        self.failed = sum(status != 200 for status in earlier)
        self.waiting = ""  # why the last request was not taken
        self._total, self._earlier, self._new = total, len(earlier), 0
        self._began, self._next_line, self._said = time.monotonic(), 0.0, ""
        self._start_of_line = "\r\x1b[K" if sys.stderr.isatty() else ""

    def advance(self, line: Line, status: int, message: str) -> None:
        self._new, self.waiting = self._new + 1, ""
        if status != 200:
            self.failed += 1
            self._say(f"line {line.number}: HTTP {status}: {printable(message)}")

    def show(self, last: bool = False) -> None:
        now, done = time.monotonic(), self._earlier + self._new
        if self.waiting and self.waiting[:20] != self._said[:20]:  # its numbers vary
            self._say(f"waiting: {printable(self.waiting)}")
            self._said = self.waiting
        if now < self._next_line and not last:
            return
        self._next_line = now + (0.25 if self._start_of_line else _LOG_SECONDS)
        text = f"{done}/{self._total} done, {self.failed} failed"
        if self._new:
            rate = self._new / (now - self._began)
            text += f", {rate:.3g} a second, {timedelta(0, (self._total - done) // rate)} left"
        self._say(text, end="" if self._start_of_line and not last else "\n")

    def _say(self, text: str, end: str = "\n") -> None:
        print(self._start_of_line + text, end=end, file=sys.stderr, flush=True)
