"""Every connection to Redis is made here: blocking, async, subscribed, and Celery's."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import redis
import redis.asyncio
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry as AsyncRetry
from redis.backoff import NoBackoff
from redis.retry import Retry

from tokenwire.bus import keys
from tokenwire.bus.server.checks import check_server
from tokenwire.bus.server.failures import FAILURES, is_unreachable
from tokenwire.bus.server.primary import TIMEOUT, Primary
from tokenwire.errors import SetupError
from tokenwire.settings.redis_url import RedisUrl

_CONCURRENT_CALLS = 16  # more answers at once would only keep an event loop from its tokens


def database_of(url: str) -> int:
    return RedisUrl.parse(url).database


def connect(url: str) -> redis.Redis:
    # One retry replaces a connection that went stale in the pool. Every script can be repeated.
    retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
    options = {"max_connections": 64, "retry": retry} | Primary.at(url).pool_options()
    return redis.Redis.from_pool(redis.BlockingConnectionPool(decode_responses=True, **options))


class _QueueingClient(redis.asyncio.Redis):
    """Calls wait their turn, however many they are, for as long as Redis keeps answering."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._turns = asyncio.Semaphore(_CONCURRENT_CALLS)
        self._timeouts = 0

    async def execute_command(self, *arguments: Any, **options: Any) -> Any:
        timeouts = self._timeouts
        async with self._turns:
            if self._timeouts != timeouts:
                raise redis.TimeoutError("Redis did not answer the calls ahead of this one")
            # An argument that tells the time must not count our own queue against Redis.
            arguments = tuple(each() if callable(each) else each for each in arguments)
            try:
                return await super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]
            except redis.TimeoutError:
                self._timeouts += 1
                raise


def connect_async(url: str) -> redis.asyncio.Redis:
    retry = AsyncRetry(NoBackoff(), 1, (redis.ConnectionError,))
    limits = {"max_connections": 2 * _CONCURRENT_CALLS, "timeout": TIMEOUT, "retry": retry}
    options: dict[str, Any] = limits | Primary.at(url).pool_options(is_async=True)
    pool = redis.asyncio.BlockingConnectionPool(decode_responses=True, **options)
    return _QueueingClient.from_pool(pool)


def subscriber(url: str) -> AbstractConnection:
    """A pub/sub connection, not yet connected. Reads never time out: a channel may be quiet."""
    options = Primary.at(url).pool_options(is_async=True)
    options["socket_timeout"] = None
    pool = redis.asyncio.ConnectionPool(decode_responses=True, **options)
    connection: AbstractConnection = pool.make_connection()
    return connection


def broker_settings(url: str) -> dict[str, Any]:
    """The Celery settings that have kombu connect as the bus does."""
    # The transport gets the real URL as a password, the one part that Celery never shows or sends.
    broker = f"redis://:{quote(url, safe='')}@redis/{database_of(url)}"
    return {
        "broker_url": broker,
        # Unlike the above, these hold against another program's CELERY_BROKER_URL.
        "broker_read_url": broker,
        "broker_write_url": broker,
        "broker_transport": "tokenwire.bus.tasks.transport:Transport",
        "broker_transport_options": {
            "ack_emulation": False,
            "global_keyprefix": keys.CELERY,
            "socket_timeout": 5,
            "health_check_interval": 5,
        },
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_channel_error_retry": True,
        # It cancels none of ours, which are acknowledged early. Unset, each failover brings advice.
        "worker_cancel_long_running_tasks_on_connection_loss": True,
    }


def check_redis(url: str) -> None:
    """Refuse to start against a Redis that can't be reached, or can't do what is needed."""
    parsed = RedisUrl.parse(url)
    try:
        with connect(url) as client:
            check_server(client, parsed.database)
    except (*FAILURES, SetupError, ValueError, TypeError) as error:
        raise SetupError(f"can't use Redis at {parsed.place} (see --redis-url): {error}") from error


def check_cells(urls: list[str]) -> None:
    """`check_redis` for each, except that all but one may be down."""
    mark, down = f"{keys.VERSION}check:{secrets.token_hex(8)}", 0
    for url in urls:
        try:
            check_redis(url)
        except SetupError as error:
            down += 1
            if down == len(urls) or not is_unreachable(error.__cause__):
                raise
            continue
        # Under two names, one Redis would have all its usage counted twice.
        name = RedisUrl.parse(url).name
        with suppress(*FAILURES), connect(url) as client:
            if len(urls) > 1 and (other := client.set(mark, name, ex=60, get=True)):
                raise SetupError(f"--redis-url: {other!s} and {name} are the same Redis")
