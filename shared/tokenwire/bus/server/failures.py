"""What a failure is called: to a client, and once in the operator's log."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, TypeVar

import redis

from tokenwire.errors import TokenwireError, unavailable

FAILURES = (redis.RedisError, OSError)

Result = TypeVar("Result")
_RETRY_INTERVAL = 0.1
_QUIET_SECONDS = 60  # a cause that has been away for this long is news again
_CAUSES: dict[type[BaseException], str] = {
    redis.OutOfMemoryError: "Redis is out of memory",
    redis.ReadOnlyError: "Redis is a read-only replica",
    redis.exceptions.NoPermissionError: "Redis's ACL forbids what Tokenwire needs",
    redis.AuthenticationError: "Redis refuses the user name or password",
    redis.BusyLoadingError: "Redis is loading its data",
    redis.ResponseError: "Redis answers with an error, which the operator's log has",
}

log = logging.getLogger(__name__)
_last_seen: dict[str, float] = {}  # by cause. Shared, since many loops meet the same failure.
_last_fault: dict[tuple[str, type], float] = {}


def cause_of(error: BaseException) -> str:
    """Names no address, key or user, so a client may see it."""
    if "max number of clients" in str(error):
        return "Redis has too many clients"
    causes = (cause for kind, cause in _CAUSES.items() if isinstance(error, kind))
    return next(causes, "Redis can't be reached")


def is_unreachable(error: BaseException | None) -> bool:
    """As opposed to a Redis that answers with a refusal."""
    is_refusal = isinstance(error, redis.ResponseError | redis.AuthenticationError)
    return isinstance(error, FAILURES) and not is_refusal


def report(error: BaseException, during: str) -> None:
    """Log a failure, unless it has been logged and has lasted since."""
    # Errors that Redis answers with differ; those of a connection only in their wording.
    cause = str(error)[:80] if isinstance(error, redis.ResponseError) else cause_of(error)
    now = time.monotonic()
    if now - _last_seen.get(cause, -_QUIET_SECONDS) >= _QUIET_SECONDS:
        log.warning("Redis is unavailable for %s: %s", during, error)
    _last_seen[cause] = now


class RedisUnavailable(TokenwireError):
    """Redis failed to answer a call, which may have taken effect all the same."""

    def __init__(self, cause: Exception) -> None:
        error = unavailable(cause_of(cause))
        super().__init__(error.code, error.message, retry_after=error.retry_after)
        self.cause = cause
        self.reason = str(cause)  # for the operator's log: it may name Redis's address


async def answer(call: Awaitable[Any]) -> Any:
    task = asyncio.current_task()
    cancellations = task.cancelling() if task else 0
    try:
        return await call
    except FAILURES as error:
        if isinstance(error, redis.ResponseError):  # no loop may ever make this same call
            report(error, "a request")
        raise RedisUnavailable(error) from error
    finally:
        # On Python 3.11, the `wait_for` in redis-py can swallow a cancellation.
        if task and task.cancelling() > cancellations:
            raise asyncio.CancelledError


class Outage:
    """Goes around a loop's call to Redis. It swallows a failure, and logs its start and its end."""

    def __init__(self, during: str) -> None:
        self.error: BaseException | None = None  # of the last call
        self._during = during
        self._since = 0.0

    @property
    def seconds(self) -> float:
        """For how long every call has failed."""
        return time.monotonic() - self._since if self.error else 0.0

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if isinstance(error, RedisUnavailable):
            error = error.cause
        if error is None:
            if self.error and _last_seen:
                _last_seen.clear()
                log.info("Redis is back")
        elif isinstance(error, FAILURES):
            report(error, self._during)
            if not self.error:
                self._since = time.monotonic()
        else:
            return False
        self.error = error
        return True


@contextmanager
def carrying_on(during: str) -> Iterator[None]:
    """Goes around a loop's round, and around each of its items, so that no fault ends the loop."""
    try:
        yield
    except RedisUnavailable as failure:
        report(failure.cause, during)
    except Exception as error:
        kind, now = (during, type(error)), time.monotonic()
        if now - _last_fault.get(kind, -_QUIET_SECONDS) >= _QUIET_SECONDS:
            log.exception("carrying on after a fault in %s", during)
        _last_fault[kind] = now


def persist(
    call: Callable[[], Result], patience: float, is_leaving: Callable[[], bool]
) -> Result | None:
    """Wait out an outage. After `patience` seconds, a refusal or a wish to leave gives None."""
    outage = Outage("a generation")
    while True:
        with outage:
            return call()
        is_refusal = isinstance(outage.error, redis.ResponseError)
        if outage.seconds > patience and (is_refusal or is_leaving()):
            return None
        time.sleep(_RETRY_INTERVAL)
