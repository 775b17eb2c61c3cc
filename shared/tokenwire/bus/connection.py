"""Every connection to Redis is made here: blocking, async, subscribed, and Celery's."""

from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
import redis.asyncio
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry as AsyncRetry
from redis.backoff import NoBackoff
from redis.retry import Retry

from tokenwire.bus import keys
from tokenwire.errors import SetupError

OLDEST_VERSION = 7  # the first whose scripts can carry on when memory is full
TIMEOUT = 2.0
OPTIONS: dict[str, Any] = {
    "decode_responses": True,
    "protocol": 2,
    "socket_timeout": TIMEOUT,
    "socket_connect_timeout": TIMEOUT,
    "socket_keepalive": True,
}
FAILURES = (redis.RedisError, OSError)


def database_of(url: str) -> int:
    return int(redis.ConnectionPool.from_url(url).connection_kwargs.get("db", 0))


def connect(url: str) -> redis.Redis:
    # One retry replaces a connection that went stale in the pool. Every script can be repeated.
    retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
    pool = redis.BlockingConnectionPool.from_url(url, max_connections=64, retry=retry, **OPTIONS)
    return redis.Redis.from_pool(pool)


def connect_async(url: str) -> redis.asyncio.Redis:
    retry = AsyncRetry(NoBackoff(), 1, (redis.ConnectionError,))
    # redis-py's default pool raises when it is full; this one waits.
    pool = redis.asyncio.BlockingConnectionPool.from_url(
        url, max_connections=32, timeout=TIMEOUT, retry=retry, **OPTIONS
    )
    return redis.asyncio.Redis.from_pool(pool)


def subscriber(url: str) -> AbstractConnection:
    """A pub/sub connection, not yet connected. Reads never time out: a channel may be quiet."""
    pool = redis.asyncio.ConnectionPool.from_url(url, **OPTIONS | {"socket_timeout": None})
    connection: AbstractConnection = pool.make_connection()
    return connection


def broker_settings(url: str) -> dict[str, Any]:
    """The Celery settings by which kombu makes its own connections."""
    return {
        "broker_url": _with_certificate_checks(url),
        "broker_transport_options": {
            "ack_emulation": False,
            "global_keyprefix": keys.CELERY,
            "socket_timeout": 5,
            "socket_connect_timeout": TIMEOUT,
            "socket_keepalive": True,
            "health_check_interval": 5,
        },
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_channel_error_retry": True,
    }


def _with_certificate_checks(url: str) -> str:
    """Unlike redis-py, kombu trusts any certificate unless the URL says otherwise."""
    parts = urlsplit(url)
    if parts.scheme != "rediss":
        return url
    query = {"ssl_cert_reqs": "required"} | dict(parse_qsl(parts.query))
    query.setdefault("ssl_check_hostname", str(query["ssl_cert_reqs"] != "none").lower())
    return parts._replace(query=urlencode(query)).geturl()


def check_redis(url: str) -> None:
    """Refuse to start against a Redis that can't be reached or is too old."""
    place = urlsplit(url).netloc.rpartition("@")[2]
    try:
        with connect(url) as client:
            version = str(client.info("server")["redis_version"])
    except (*FAILURES, ValueError, TypeError) as error:
        raise SetupError(f"can't use Redis at {place} (see --redis-url): {error}") from None
    if int(version.partition(".")[0]) < OLDEST_VERSION:
        raise SetupError(
            f"Redis at {place} is version {version}; {OLDEST_VERSION} or newer is needed"
        )
