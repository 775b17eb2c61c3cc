"""How scripts are put together from their files."""

import re
from importlib.resources import files

import pytest
import redis

from tokenwire.bus import keys
from tokenwire.bus.server.failures import RedisUnavailable
from tokenwire.bus.server.scripts import Script, included_by, offered_by, read

BUS = files("tokenwire.bus")
FILES = sorted(str(path.relative_to(BUS)) for path in BUS.rglob("*.lua"))
BASE = "server/lib/redis.lua"
LIBRARIES = [path for path in FILES if "/lib/" in path and path != BASE]


def code_of(path):
    return re.sub(r"'[^'\n]*'|--.*", "", read(path))


def uses(path, name):
    is_called = f"function {name}(" in "".join(map(read, LIBRARIES))
    use = rf"(?<![\w.]){name}" + (r"\(" if is_called else r"\b")
    return re.search(use, code_of(path)) and f"local function {name}(" not in read(path)


@pytest.mark.parametrize("path", [path for path in FILES if path != BASE])
def test_a_file_includes_exactly_the_libraries_that_it_uses(path):
    others = (each for each in LIBRARIES if each != path)
    used = {each for each in others if any(uses(path, name) for name in offered_by(each))}
    assert set(included_by(path)) == used


def test_no_two_libraries_offer_one_name():
    names = [name for path in (BASE, *LIBRARIES) for name in offered_by(path)]
    assert len(names) == len(set(names))


def test_a_short_script_is_sent_short():
    assert Script("accounts/totals", 0).text.count("\n") < 60


def test_only_the_short_path_and_the_base_call_redis_directly():
    """Every other call has its numbers written out by `call`."""
    assert sorted(re.findall(r"redis\.p?call\b(.*?\))", "".join(map(read, FILES)))) == [
        "('HMGET', key, ...)",
        "('INFO', 'memory')",
        "('MGET', unpack(names)",
        "('PUBLISH', CHANNEL .. address, message)",
        "('TIME')",
        "('XADD', log, id, type, string.sub(message, from)",
        "('XLEN', log)",
        "('ZRANGE', key, '0', '0')",
        "(unpack(words, 1, count)",
    ]


@pytest.mark.parametrize("number", ["1803500000000", "100000000", "-300000000", "0.125"])
def test_a_number_reaches_redis_as_its_digits(pool, number):
    spy = "local redis = { call = redis.call, pcall = function(_, n) return type(n) .. n end }"
    script = f"{spy} local {', '.join(offered_by(BASE))}\n{read(BASE)} return call('X', {number})"
    assert pool.redis.eval(script, 0, "{}") == f"string{number}"


def line_at(error):
    path, line = re.search(r"bus/(\S+\.lua):(\d+)", error).groups()
    return path, read(path).splitlines()[int(line) - 1]


def test_an_error_names_its_file_and_line(bare, pool):
    address = pool.create("x")
    pool.redis.set(keys.WAITS, "not a sorted set", ex=60)
    with pytest.raises(redis.ResponseError, match="WRONGTYPE") as refused:
        bare.bus.stop(address)
    path, line = line_at(str(refused.value))
    assert path == "lifecycle/lib/transitions.lua" and "'ZREM', WAITS" in line

    with pytest.raises(RedisUnavailable) as failed:
        pool.run(pool.bus.run("accounts/totals"))
    path, line = line_at(failed.value.reason)
    assert path == "accounts/totals.lua" and "args.tags" in line
