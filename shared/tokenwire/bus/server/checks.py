"""What can be known at start-up about a Redis that answers."""

import logging
from typing import Any

import redis

from tokenwire.bus import keys
from tokenwire.errors import SetupError

OLDEST_VERSION = 7  # the first whose scripts can carry on when memory is full

# One well-formed call for each of the ACL's categories that is used. Redis 7 may crash on others.
_CALLS = (
    "PING",
    "MULTI",
    "TIME",
    "PEXPIRE {key} 1",
    "SET {key} a",
    "MGET {key}",
    "HSET {key} a a",
    "HMGET {key} a",
    "ZADD {key} 1 a",
    "SADD {key} a",
    "LPUSH {key} a",
    "BRPOP {key} 1",
    "XADD {key} * a a",
    "XRANGE {key} - +",
    "MEMORY USAGE {key}",
    "PUBLISH {channel} a",
    "SUBSCRIBE {channel}",
    # kombu's. A pattern is allowed only if the ACL has it to the letter.
    "PSUBSCRIBE {fanout}celery.pidbox",
)
_MAY_CALL = "return redis.acl_check_cmd(unpack(ARGV))"

log = logging.getLogger(__name__)


def check_server(client: redis.Redis, database: int) -> None:
    # INFO would tell the same, but an ACL without `@dangerous` forbids it.
    try:
        fields = client.execute_command("HELLO", 2)
    except redis.ResponseError as error:
        if "unknown command" not in str(error):
            raise
        raise SetupError(f"version {OLDEST_VERSION} or newer is needed: {error}") from None
    server = dict(zip(fields[::2], fields[1::2], strict=True))
    if int(server["version"].partition(".")[0]) < OLDEST_VERSION:
        raise SetupError(f"it is version {server['version']}; {OLDEST_VERSION} or newer is needed")
    if server["mode"] == "cluster":
        raise SetupError("it runs in Cluster mode; use a single primary, with or without Sentinel")
    if server["mode"] == "sentinel":
        raise SetupError("it is a sentinel; write redis+sentinel://host:port/NAME")
    if server["role"] != "master":
        raise SetupError("it is a read-only replica; give the primary, or use Sentinel")
    if forbidden := _forbidden(client, database):
        some = ", ".join(forbidden[:3])
        raise SetupError(f"its ACL forbids calls such as {some}; docs/redis.md has one that works")
    try:
        _warn_of_eviction(client.info("memory"))
    except redis.ResponseError:
        log.warning("Redis forbids INFO, so its maxmemory can't be shared out between keys")


def _forbidden(client: redis.Redis, database: int) -> list[str]:
    names = {
        "key": keys.VERSION + "check",
        "channel": keys.channels(database) + "check",
        "fanout": f"{keys.CELERY}/{database}.",
    }
    calls = [call.format(**names) for call in _CALLS]
    may_call = client.register_script(_MAY_CALL)
    return [f"`{call}`" for call in calls if not may_call(args=call.split())]


def _warn_of_eviction(memory: Any) -> None:
    policy = memory.get("maxmemory_policy", "noeviction")
    if policy != "noeviction":
        log.warning(
            "Redis's maxmemory-policy is %s: when it is full, it will drop replies that are still "
            "running. Set it to noeviction",
            policy,
        )
