"""How every process connects to Redis."""

from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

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


def connect(url: str) -> redis.Redis:
    # One retry replaces a connection that went stale in the pool. Every script can be repeated.
    retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
    pool = redis.BlockingConnectionPool.from_url(url, max_connections=64, retry=retry, **OPTIONS)
    return redis.Redis.from_pool(pool)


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
