"""What one caller's queue, prompt or gateway may not do to another's."""

import asyncio
import time

import pytest

from tests.support.stand_ins import MODEL
from tokenwire.bus import keys
from tokenwire.errors import TokenwireError
from tokenwire.request import Request


def test_the_sweep_never_looks_at_waiting_background_work(pool):
    worker = pool.add_worker(1)
    running = pool.create("running")
    pool.deliver()
    waiting = [pool.create(str(index), "b") for index in range(20)]
    pool.run(pool.bus.watch(waiting))
    assert pool.redis.zrange(keys.DUE, 0, -1) == [running] and worker.ids == ["running"]
    for address in waiting:
        assert pool.redis.zscore(keys.WAITS, address) == int(pool.record(address)["deadline"])


def test_a_lapsed_lease_is_seen_ahead_of_any_number_of_waits(pool):
    pool.add_worker(1)
    running = pool.create("running")
    pool.deliver()
    pool.redis.zadd(keys.WAITS, {f"b.{index}": 0 for index in range(5000)})
    pool.redis.expire(keys.WAITS, 60)
    pool.redis.zadd(keys.DUE, {running: 1})
    pool.redis.hset(keys.SWEEP, mapping={"ran": 2**45, "grace": 0})
    pool.run(pool.bus.sweep())
    assert pool.record(running)["strikes"] == "1"


def hand_back(pool, worker, context):
    (claim, _), = worker.running.values()  # fmt: skip
    update = {"address": claim.address, "fence": claim.fence, "after": 0, "events": [], "tokens": 0}
    update |= {"record": ["min_context", context], "release": True}
    assert worker._bus.append([update]) == ["queued"]
    worker.running.clear()
    worker.refill(claim.address, claim.fence)
    return claim


def test_a_long_prompt_waits_in_its_line_for_a_large_worker_and_blocks_nobody(pool):
    large = pool.add_worker(1, context=8192)
    pool.create("occupies", "b", max_tokens=1)
    pool.deliver()
    small = pool.add_worker(1, context=2048)
    long = pool.create("long", "a")
    pool.deliver()
    assert hand_back(pool, small, 3000).largest_context == 8192
    assert pool.deliver() == [] and pool.redis.zscore(keys.FIRST + MODEL, long) is None
    pool.create("short", "a")
    assert pool.deliver() == ["short"]
    pool.create("later", "a")
    pool.step()
    pool.deliver()
    assert (small.ids, large.ids) == (["short"], ["long"])


def test_a_long_prompt_goes_back_to_a_small_worker_once_the_large_one_has_gone(pool):
    large = pool.add_worker(1, context=8192)
    pool.create("occupies", "b", max_tokens=1)
    pool.deliver()
    small = pool.add_worker(2, context=2048)
    long = pool.create("long", "a")
    pool.deliver()
    hand_back(pool, small, 3000)
    large.info.draining = True
    pool.beat(large)
    assert small.claim(long).largest_context == 2048


def test_a_gateway_that_is_short_of_cpu_says_so(pool, monkeypatch):
    pool.create("sets-the-clock")
    monkeypatch.setattr("tokenwire.bus.lifecycle.create.TIMEOUT", 0.1)
    monkeypatch.setattr("tokenwire.bus.server.clients.TIMEOUT", 0.1)

    async def create_on_a_busy_loop():
        call = pool.bus.create(MODEL, {keys.address("", "x"): Request(prompt="x")}, "x", "run")
        creating = asyncio.ensure_future(call)
        while not creating.done():
            await asyncio.sleep(0)
            time.sleep(0.1)  # noqa: ASYNC251
        await creating

    pool.redis.client_kill_filter(_type="normal", skipme=True)
    with pytest.raises(TokenwireError, match="this gateway is short of CPU"):
        pool.run(create_on_a_busy_loop())


def test_counts_on_a_full_pool_wait_for_no_slot_and_preempt_nobody(pool):
    worker = pool.add_worker(2)
    for id in "ab":
        pool.create(id, "busy")
    pool.deliver()
    counts = [keys.address("other", f"count-{index}") for index in range(10)]
    for address in counts:
        call = pool.bus.create(MODEL, {address: Request(prompt="x")}, "d", "run", job="count")
        pool.run(call)
        pool.age(address, "queued_at")
    pool.tasks += worker._bus.heartbeat(worker.info, {}, "count")[0]
    pool.sweep()
    assert [task[:3] for task in pool.tasks] == [
        (address, worker.info.id, "count") for address in counts[:2]
    ]
    assert [pool.record(keys.address("busy", id))["state"] for id in "ab"] == ["running"] * 2
    assert pool.run(pool.bus.queue_depths([MODEL])) == {MODEL: 0}
