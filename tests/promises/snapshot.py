"""All of a Redis as JSON, and back again as if no time had passed."""

import re

_TIME = 10**13  # a time in milliseconds is below this; a queue's score has a rank above it
DAY_MS = 24 * 3600 * 1000
_NEAR_MS = 30 * DAY_MS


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
    for key, stored in moved_to(_now(redis), snapshot).items():
        value = stored["value"]
        match stored["type"]:
            case "string":
                redis.set(key, value)
            case "hash":
                redis.hset(key, mapping=value)
            case "list":
                redis.rpush(key, *value)
            case "set":
                redis.sadd(key, *value)
            case "zset":
                redis.zadd(key, value)
            case "stream":
                for id, fields in value.items():
                    redis.xadd(key, fields, id=id)
        if stored["ttl_ms"] > 0:
            redis.pexpire(key, stored["ttl_ms"])


def moved_to(now, snapshot):
    """Its keys as they would be had it been taken at `now`."""
    then = snapshot["time_ms"]

    def number(value):
        return value + now - then if abs(value % _TIME - then) < _NEAR_MS else value

    def text(value):
        """A time, also in an entry's id, a webhook's name or a list's place (microseconds)."""
        time = r"(?<![^ -])\d{13}(?=$| |\d{3}-)"
        return re.sub(time, lambda match: str(number(int(match[0]))), value)

    def name(key):
        if match := re.fullmatch(r"(\w+:(?:usage|rows|spent):)(\d+)", key):
            return f"{match[1]}{int(match[2]) + now // DAY_MS - then // DAY_MS}"
        return text(key)

    move = {
        "string": text,
        "hash": lambda fields: {field: text(value) for field, value in fields.items()},
        "list": list,
        "set": list,
        "zset": lambda scores: {text(member): number(score) for member, score in scores.items()},
        "stream": lambda entries: {text(id): fields for id, fields in entries.items()},
    }
    return {
        name(key): stored | {"value": move[stored["type"]](stored["value"])}
        for key, stored in snapshot["keys"].items()
    }


def records_of(snapshot):
    """The generations' records, by address."""
    stored = {key.partition(":record:")[2]: each for key, each in snapshot["keys"].items()}
    return {address: each["value"] for address, each in stored.items() if address}


def _now(redis):
    seconds, microseconds = redis.time()
    return seconds * 1000 + microseconds // 1000
