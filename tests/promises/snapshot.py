"""All of a Redis as JSON, and back again as if no time had passed."""

import re

_TIME = 10**13  # a time in milliseconds is below this; a queue's score has a rank above it
_NEAR_MS = 30 * 24 * 3600 * 1000


def export(redis):
    read = {
        "string": redis.get,
        "hash": lambda key: dict(sorted(redis.hgetall(key).items())),
        "list": lambda key: redis.lrange(key, 0, -1),
        "set": lambda key: sorted(redis.smembers(key)),
        "zset": lambda key: dict(redis.zrange(key, 0, -1, withscores=True)),
        "stream": lambda key: dict(redis.xrange(key)),
    }
    keys = {}
    for key in sorted(redis.keys()):
        kind = redis.type(key)
        keys[key] = {"type": kind, "ttl_ms": redis.pttl(key), "value": read[kind](key)}
    return {"time_ms": _now(redis), "keys": keys}


def restore(redis, snapshot):
    then = snapshot["time_ms"]
    elapsed = _now(redis) - then

    def moved(number):
        return number + elapsed if abs(number % _TIME - then) < _NEAR_MS else number

    def moved_text(text):
        """A field that is a time, or an entry id that ends in one."""
        match = re.fullmatch(r"(\d+-)?(\d{13})", text)
        return f"{match[1] or ''}{moved(int(match[2]))}" if match else text

    for key, stored in snapshot["keys"].items():
        value = stored["value"]
        match stored["type"]:
            case "string":
                redis.set(key, moved_text(value))
            case "hash":
                redis.hset(key, mapping={name: moved_text(text) for name, text in value.items()})
            case "list":
                redis.rpush(key, *value)
            case "set":
                redis.sadd(key, *value)
            case "zset":
                redis.zadd(key, {member: moved(score) for member, score in value.items()})
            case "stream":
                for id, fields in value.items():
                    redis.xadd(key, fields, id=moved_text(id))
        if stored["ttl_ms"] > 0:
            redis.pexpire(key, stored["ttl_ms"])


def _now(redis):
    seconds, microseconds = redis.time()
    return seconds * 1000 + microseconds // 1000
