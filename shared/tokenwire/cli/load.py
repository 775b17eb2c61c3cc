"""Puts a load on an OpenAI-style server and times what comes back.

Plain threads and http.client: they cost little per token, and may share cores with the server.
"""

import json
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPSConnection
from itertools import pairwise
from threading import Semaphore, Thread
from typing import Any
from urllib.parse import urlsplit

from tokenwire.cli.workload import Workload

_SILENCE_SECONDS = 600
_MOST_THREADS = 4096


@dataclass(frozen=True)
class Server:
    """The OpenAI-style server under load, and what to ask it for."""

    url: str  # without /v1
    model: str
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Timing:
    """When one request was sent and each piece of its reply arrived."""

    started: float
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    error: str | None = None


def time_request(server: Server, path: str, body: dict[str, Any], due: float = 0) -> Timing:
    """A request that starts later than it was `due` counts its delay."""
    timing, parts = Timing(due or time.perf_counter()), urlsplit(server.url)
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    headers = {"Content-Type": "application/json", **server.headers}
    try:
        with closing(kind(parts.netloc, timeout=_SILENCE_SECONDS)) as connection:
            connection.request("POST", parts.path + path, json.dumps(body).encode(), headers)
            response = connection.getresponse()
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}: {response.read(300).decode()}")
            finished = [_take(line, timing) for line in response if line.startswith(b"data:")]
        if not any(finished):
            raise ValueError("the stream ended with no finish reason")
    except Exception as error:  # whatever a server sends, the request must be counted
        timing.error = str(error) or type(error).__name__
    timing.tokens = timing.tokens or len(timing.arrivals)
    return timing


def _take(line: bytes, timing: Timing) -> bool:
    """Note one chunk. Returns whether it finishes the reply."""
    if (payload := line[5:].strip()) == b"[DONE]":
        return False
    chunk = json.loads(payload)
    if "error" in chunk:
        raise ValueError(str(chunk["error"]))
    timing.tokens = int((chunk.get("usage") or {}).get("completion_tokens") or timing.tokens)
    choice = (chunk.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    if choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
        timing.arrivals.append(time.perf_counter())
    return bool(choice.get("finish_reason"))


def run_load(
    server: Server,
    workload: Workload,
    requests: int,
    streams: int | None = None,
    rate: float | None = None,
    progress: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """`streams` requests at a time or, whatever the server does, `rate` new ones a second."""
    timings: list[Timing] = []
    places = Semaphore(streams or _MOST_THREADS)

    def request(due: float) -> None:
        try:
            timings.append(time_request(server, workload.path, workload.body(server.model), due))
            progress()
        finally:
            places.release()

    started = time.perf_counter()
    threads = []
    for index in range(requests):
        due = started + index / rate if rate else 0
        time.sleep(max(0, due - time.perf_counter()))
        places.acquire()
        # Daemons, so that Ctrl-C need not wait for the server.
        threads.append(Thread(target=request, args=(due,), daemon=True))
        threads[-1].start()
    for thread in threads:
        thread.join()
    seconds = time.perf_counter() - started
    good = [timing for timing in timings if not timing.error]
    tokens = sum(timing.tokens for timing in good)
    return {
        **({"rate": rate} if rate else {"streams": streams}),
        "requests": requests,
        "errors": len(timings) - len(good),
        "first_error": next((timing.error for timing in timings if timing.error), None),
        "seconds": round(seconds, 3),
        "tokens": tokens,
        "tokens_per_second": round(tokens / seconds, 1),
        "first_token_ms": percentiles([t.arrivals[0] - t.started for t in good if t.arrivals]),
        "between_tokens_ms": percentiles([b - a for t in good for a, b in pairwise(t.arrivals)]),
    }


def percentiles(seconds: list[float]) -> dict[str, float | None]:
    """In milliseconds."""
    ordered = sorted(seconds)
    places = {f"p{rank}": math.ceil(len(ordered) * rank / 100) - 1 for rank in (50, 99)}
    return {name: round(1000 * ordered[at], 2) if ordered else None for name, at in places.items()}
