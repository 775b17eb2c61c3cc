"""What a key may keep in Redis, and what a refusal costs."""

import json

import pytest

from tests.support.stand_ins import MODEL
from tokenwire.bus import keys
from tokenwire.bus.accounts.account import Account, Limits
from tokenwire.errors import TokenwireError
from tokenwire.protocol import encode
from tokenwire.request import Request

MB = 10**6


def held(pool, owner):
    tag = keys.address(owner, "").rstrip(".")
    return int(pool.redis.hget(keys.BYTES, tag if ":" in owner else keys.tenant_of(tag)) or 0)


def fill(pool, owner, account=None):
    """Stores all that it can, in ever smaller requests. Returns the last refusal."""
    for size in (8 * MB, MB, 50_000):
        with pytest.raises(TokenwireError) as refusal:
            for index in range(200):
                pool.create(f"{size}-{index}", owner, account=account, prompt="x" * size)
                pool.sweep()
    return refusal.value


def limit_memory(pool, megabytes):
    pool.redis.config_set("maxmemory", megabytes * MB)
    pool.sweep()


def test_keys_that_store_all_they_can_leave_room_for_another(pool):
    limit_memory(pool, 100)
    for hog in ("a", "b"):
        refusal = fill(pool, hog)
        assert (refusal.code, refusal.retry_after) == ("rate_limited", 10)
        assert "this key holds" in refusal.message and "over its share" in refusal.message
        if hog == "a":
            pool.create("small", "b", prompt="x" * 2 * MB)
            pool.create("largest", "b", prompt="x" * 8 * MB)
    assert 40 * MB < held(pool, "a") < 67 * MB
    for index in range(20):
        pool.create(str(index), "c", prompt="x" * 20_000)


def test_a_user_who_stores_all_it_can_leaves_room_for_its_key_s_others(pool):
    limit_memory(pool, 40)
    assert "this user holds" in fill(pool, "a:x", Account(subject="x")).message
    pool.create("y", "a:y", account=Account(subject="y"), prompt="x" * 500_000)


def test_with_no_limit_nothing_is_refused_but_all_is_counted(pool):
    for index in range(12):
        pool.create(str(index), "a:x", prompt="x" * 8 * MB)
        pool.sweep()
    assert 96 * MB < held(pool, "a") == held(pool, "a:x") < 105 * MB


@pytest.mark.parametrize("level", ["key", "user"])
def test_stored_mb_is_a_hard_limit_until_something_is_deleted(pool, level):
    account = Account(subject="x", **{f"{level}_limits": Limits(stored_mb=3)})
    assert f"this {level} holds" in (message := fill(pool, "a:x", account).message)
    assert "stored_mb is 3" in message
    assert 2.8 * MB < held(pool, "a:x") <= 3.02 * MB
    pool.run(pool.bus.erase(keys.address("a:x", f"{MB}-0")))
    pool.create("again", "a:x", account=account, prompt="x" * 900_000)


def test_a_reply_that_grows_past_the_limit_ends_and_so_do_those_behind_it(pool):
    account, worker = Account(key_limits=Limits(stored_mb=1)), pool.add_worker(1)
    growing, behind = (pool.create(id, "a", account=account) for id in ("growing", "behind"))
    pool.deliver()
    (fence,) = worker.running
    outcome, seq = "running", 0
    while outcome == "running":
        event = encode("token", id="growing", seq=seq + 1, text="x" * 10_000)
        update = {"address": growing, "fence": fence, "after": seq, "tokens": 1, "record": []}
        (outcome,), seq = worker._bus.append([update | {"events": [event]}]), seq + 1
    assert 80 < seq < 105
    worker.refill(growing, fence)
    assert pool.deliver() == []
    for address in (growing, behind):
        last = pool.redis.xrevrange(keys.LOG + address, count=1)[0][1]["done"]
        error = json.loads(last)["error"]
        assert error["code"] == "rate_limited" and "stored_mb" in error["message"]


def test_a_large_request_that_is_refused_never_reaches_redis(pool):
    account = Account(key_limits=Limits(requests_per_minute=2))
    for id in "ab":  # asking first is not charged as a request
        pool.create(id, account=account, prompt="x" * MB)
    before = pool.redis.info("stats")["total_net_input_bytes"]
    with pytest.raises(TokenwireError, match="2 requests a minute"):
        pool.create("c", account=account, prompt="x" * 8 * MB)
    assert pool.redis.info("stats")["total_net_input_bytes"] - before < 2000


def test_a_large_request_reaches_its_worker_whole(pool):
    worker = pool.add_worker(1)
    assert worker.claim(pool.create("x", prompt="é" * MB)).request.prompt == "é" * MB


def expire(pool, address):
    pool.redis.delete(keys.RECORD + address, keys.LOG + address)
    pool.redis.zadd(keys.ITEMS, {address: 0})
    pool.sweep()


def test_a_conversation_is_stored_once_and_goes_with_its_last_turn(pool):
    messages, turns = [], {}
    for turn in range(200):
        messages = [*messages, {"role": "user", "content": f"é {turn} " * 300}]
        instructions = [{"role": "system", "content": f"Rule {turn}"}] * (turn % 2)
        address = keys.address("a", str(turn))
        turns[address] = Request(messages=instructions + messages, seed=1)
        call = (MODEL, {address: turns[address]}, str(turn), "run", None, {"note": "{}"})
        pool.run(pool.bus.create(*call, conversation=len(messages)))
    assert 0.4 * MB < pool.redis.memory_usage(keys.SEGMENTS + keys.owner_of(address), 0) < 0.6 * MB
    assert held(pool, "a") < 0.6 * MB + 200 * 15_000

    for index, address in enumerate(list(turns)):
        if index % 33 == 0 or index > 197:
            stored = pool.run(pool.bus.record(address, "request"))["request"]
            assert Request.model_validate_json(stored) == turns[address]
        if index % 2:
            pool.run(pool.bus.erase(address))
        else:
            expire(pool, address)
    assert not pool.redis.exists(keys.SEGMENTS + keys.owner_of(address), keys.BYTES)


def test_a_group_s_shared_request_counts_until_it_is_deleted(pool):
    request, group = Request(prompt="x" * MB), keys.address("a", "call")
    pool.run(pool.bus.create(MODEL, {f"{group}-{i}": request for i in range(4)}, "d", "run", group))
    assert MB < held(pool, "a") < 1.2 * MB
    pool.run(pool.bus.erase(group))
    assert held(pool, "a") == 0


def test_what_outlives_a_deleted_generation_is_counted(pool):
    repeated = json.dumps({"metadata": "x" * 16_000})
    account = Account("a", "x", usage_days=1, webhook=repeated, webhook_ms=60_000)
    pool.run(pool.bus.erase(pool.create("x", "a:x", account=account)))
    assert held(pool, "a") > held(pool, "a:x") > 16_000
