"""Placement's scripts on a real Redis, with stand-ins for workers."""

import json
import signal
from collections import Counter

import pytest

from tests.support.cluster import wait_for
from tests.support.http import ask
from tests.support.stand_ins import MODEL
from tests.support.timeless_pool import FOREVER
from tokenwire.bus import keys
from tokenwire.bus.accounts.account import Account
from tokenwire.bus.messages import VERSION
from tokenwire.bus.server.failures import RedisUnavailable
from tokenwire.errors import TokenwireError
from tokenwire.request import Request


@pytest.mark.parametrize(
    ("owners", "weights"), [(("a", "b"), (1, 1)), (("a", "b"), (3, 1)), (("a:x", "a:y"), (1, 1))]
)
def test_floods_are_served_tokens_by_weight_whatever_their_replies_lengths(pool, owners, weights):
    for owner, weight, length, count in zip(owners, weights, (8, 50), (350, 50), strict=True):
        for index in range(count):
            pool.create(str(index), owner, account=Account(weight=weight), max_tokens=length)
    worker, served = pool.add_worker(8), Counter()
    for step in range(350):
        served.update(address.partition(".")[0] for address in pool.step())
        if step % 10 == 0:
            pool.beat(worker)
    first, second = (served[keys.address(owner, "").rstrip(".")] for owner in owners)
    assert first + second == 8 * 350
    assert first / second == pytest.approx(weights[0] / weights[1], rel=0.1)


def test_a_key_gains_nothing_by_having_many_users_or_by_having_been_idle(pool):
    pool.add_worker(1)
    for index in range(60):
        pool.create("many", f"a:{index}", max_tokens=1)
    for _ in range(30):
        pool.step()
    for index in range(30):
        pool.create(f"late-{index}", "b", max_tokens=1)
    assert 8 <= pool.order_of_starts()[:20].count("many") <= 12


@pytest.mark.parametrize("paused", [False, True])
def test_a_newcomer_is_not_owed_what_was_served_while_nobody_waited(pool, paused):
    worker = pool.add_worker(4)
    early = [pool.create(f"early-{index}", "a", "pause", max_tokens=320) for index in range(4)]
    for address in early:
        pool.redis.hset(keys.RECORD + address, "watched", FOREVER)
    for _ in range(300):
        pool.step()
    for address in early:
        pool.redis.hincrby(keys.RECORD + address, "claimed_at", -3_600_000)
    if paused:
        pool.redis.hset(keys.SWEEP, mapping={"heard": FOREVER, "excused": 0})
        for address in early:
            pool.redis.hset(keys.RECORD + address, "watched", 0)
            pool.redis.delete(keys.GATE + address)
        pool.step()
        assert not worker.ids
        for address in early:
            pool.tasks += pool.run(pool.bus.readmit(address))[0]
            pool.redis.hset(keys.RECORD + address, "watched", FOREVER)
    for index in range(60):
        for owner in "ab":
            pool.create(owner + str(index), owner, max_tokens=20)
    pool.beat(worker)
    served = Counter(keys.tenant_of(address) for _ in range(300) for address in pool.step())
    first, second = (served[keys.tenant_of(keys.address(owner, ""))] for owner in "ab")
    assert first + second == 4 * 300
    assert first == pytest.approx(second, rel=0.2)


def test_users_with_one_request_each_are_served_as_they_came(pool):
    for index in range(30):
        pool.create(str(index), f"a:{index}", max_tokens=1)
    pool.add_worker(1)
    assert pool.order_of_starts() == list(map(str, range(30)))


@pytest.mark.parametrize(("granted", "place"), [(None, 1), ("high", 5)])
def test_priority_counts_across_keys_only_where_it_was_granted(pool, granted, place):
    for index in range(5):
        account = Account(max_priority=granted)
        pool.create(f"loud-{index}", "a", account=account, priority="high", max_tokens=1)
    pool.create("quiet", "b", max_tokens=1)
    pool.add_worker(1)
    assert pool.order_of_starts().index("quiet") == place


def test_a_reply_that_is_attached_again_goes_first_only_among_its_owners(pool):
    worker = pool.add_worker(1)
    paused = pool.create("paused", "a", "pause", max_tokens=2)
    pool.deliver()
    pool.redis.hset(keys.RECORD + paused, "watched", 0)
    pool.redis.hset(keys.SWEEP, mapping={"heard": FOREVER, "excused": 0})
    worker.step()
    assert pool.record(paused)["state"] == "paused"
    for id, owner in [("busy", "c"), ("other", "b"), ("own", "a")]:
        pool.create(id, owner, max_tokens=1)
    pool.run(pool.bus.readmit(paused))
    pool.redis.hset(keys.RECORD + paused, "watched", FOREVER)
    assert pool.order_of_starts() == ["busy", "other", "paused", "own"]


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("owners", [("a", "b"), ("a:x", "a:y")])
def test_the_youngest_reply_of_a_flood_gives_way_and_is_then_left_to_run(pool, owners, slots):
    worker = pool.add_worker(slots)
    flood = [pool.create(f"long-{index}", owners[0]) for index in range(slots + 3)]
    pool.step()
    short = pool.create("short", owners[1], max_tokens=1)
    for _ in range(5):
        pool.step()
    pool.beat(worker)
    pool.redis.hset(keys.RECORD + short, "queued_at", FOREVER)
    pool.sweep()
    assert not pool.tasks  # it has not waited yet
    pool.redis.hset(keys.RECORD + short, "queued_at", 0)
    pool.sweep()
    youngest = pool.record(flood[slots - 1])
    assert (youngest["state"], youngest["completion_tokens"]) == ("queued", "6")
    assert pool.deliver() == ["short"]
    pool.step()
    assert pool.deliver() == [f"long-{slots - 1}"]

    pool.age(pool.create("again", owners[1]), "queued_at")
    pool.step()
    pool.beat(worker)
    pool.sweep()
    assert pool.record(flood[slots - 1])["state"] == "running"
    assert pool.deliver() == (["again"] if slots > 1 else [])


def test_nothing_gives_way_among_equals(pool):
    worker = pool.add_worker(2)
    for user in "xy":
        pool.create(user, f"a:{user}")
    pool.step()
    for owner in ("a:x", "a:z"):
        pool.age(pool.create("waits", owner), "queued_at")
    pool.run(pool.bus.stop(keys.address("a:x", "waits")))
    for _ in range(600):
        pool.step()
    pool.beat(worker)
    pool.sweep()
    assert (worker.ids, list(pool.tasks)) == (["x", "y"], [])


def test_new_work_goes_to_the_least_loaded(pool):
    busy = pool.add_worker(32)
    for index in range(16):
        pool.create(f"old-{index}")
    idle = pool.add_worker(32)
    for index in range(12):
        pool.create(f"new-{index}", prompt=str(index))
    pool.deliver()
    assert (len(busy.ids), len(idle.ids)) == (16, 12)


def turns(kind, chat, count):
    said = [f"chat {chat}, turn {turn}. " * 12 for turn in range(count)]
    if kind == "messages":
        system = {"role": "system", "content": "Be brief. " * 40}
        return {"messages": [system, *(ask(text)[0] for text in said)]}
    if kind == "chat":  # its history is cut, so that no prefix is left
        return {"messages": ask(said[-1]), "chat": str(chat)}
    text = "Be brief. " * 40 + "".join(said)
    return {"prompt": text if kind == "text" else list(text.encode())}


@pytest.mark.parametrize("kind", ["messages", "text", "tokens", "chat"])
def test_a_chat_returns_to_its_worker_and_a_shared_system_prompt_attracts_nobody(pool, kind):
    for _ in range(4):
        pool.add_worker(8)
    homes = {}
    for turn in range(1, 4):
        for chat in range(11):
            address = pool.create(f"{chat}-{turn}", max_tokens=1, **turns(kind, chat, turn))
            pool.step()
            worker = pool.record(address)["worker"]
            assert homes.setdefault(chat, worker) == worker
    assert sorted(Counter(homes.values()).values()) == [2, 3, 3, 3]


@pytest.mark.parametrize("shared", [{"messages": ask("Hi")}, {"prompt_cache_key": "all"}])
def test_a_prefix_that_all_share_makes_no_worker_hot(pool, shared):
    workers = [pool.add_worker(16) for _ in range(4)]
    for index in range(24):
        pool.create(str(index), **shared)
    pool.deliver()
    assert max(len(worker.ids) for worker in workers) <= 1.5 * 24 / 4


def test_a_draining_worker_hands_over_only_as_slots_come_free(pool):
    leaving = pool.add_worker(3)
    for id in "xyz":
        pool.create(id)
    staying = pool.add_worker(2)
    pool.create("short", max_tokens=8)
    pool.step()
    leaving.info.draining = True
    for _ in range(3):
        pool.beat(leaving)
        pool.step()
    assert (len(leaving.ids), len(staying.ids)) == (2, 2)
    pool.create("newcomer")
    for _ in range(8):
        pool.beat(leaving)
        pool.step()
    assert (len(leaving.ids), set(staying.ids) < set("xyz"), len(staying.ids)) == (1, True, 2)


def test_a_slot_kept_before_a_reply_began_is_given_up_if_its_worker_is_too_small(pool):
    leaving = pool.add_worker(1)
    pool.create("x")
    pool.deliver()
    small = pool.add_worker(1, context=100)
    leaving.info.draining = True
    pool.beat(leaving)  # nothing is known yet of the context that it needs
    pool.step()
    pool.beat(small)
    assert (leaving.ids, pool.deliver()) == ([], [])
    large = pool.add_worker(1)
    assert (pool.deliver(), small.ids, large.ids) == (["x"], [], ["x"])


def test_a_task_that_outlasted_its_reservation_is_good_while_its_worker_has_room(pool):
    slow = pool.add_worker(1)
    address = pool.create("x")
    pool.tasks.clear()
    pool.redis.zadd(keys.LOAD + MODEL, {"gone": 0})  # a pool's only worker is never barred
    pool.sweep(address)
    assert "reserved" not in pool.record(address)
    assert slow.claim(address)


def test_a_lapsed_reservation_is_no_strike_and_bars_its_worker(pool):
    stuck = pool.add_worker(8, "stuck")
    address = pool.create("x")
    pool.tasks.clear()
    pool.add_worker(8, "sound")
    pool.sweep(address)
    pool.redis.hincrby(keys.MEMBER + "stuck", "barred_until", 3_600_000)
    pool.create("y", prompt="other")
    assert [task.worker for task in pool.tasks] == ["sound", "sound"]
    assert stuck.claim(address) is None
    assert pool.deliver() == ["x", "y"]
    assert "strikes" not in pool.record(address)


def test_reservations_last_while_their_worker_claims_unless_it_has_got_past_them(pool):
    worker = pool.add_worker(8, "slow")
    first, second, third = (pool.create(id) for id in "abc")
    pool.tasks.clear()
    worker.claim(first)
    pool.redis.hset(keys.MEMBER + "slow", "claimed_at", FOREVER)
    pool.age(second, "reserved_at")
    pool.sweep(second, third)
    assert [task[:2] for task in pool.tasks] == [(second, "slow")]


def test_a_workers_queue_and_reservations_go_when_it_does(pool):
    worker = pool.add_worker(1, "gone")
    address = pool.create("x")
    pool.redis.lpush(keys.TASKS + "gone", "task")
    pool.add_worker(1, "other")
    worker.info.alive = False
    pool.beat(worker)
    pool.sweep()
    assert pool.tasks[-1][:2] == (address, "other")
    assert not pool.redis.exists(keys.TASKS + "gone", keys.SLOTS + "gone")


def test_a_lost_record_gives_its_slot_and_its_turn_back(pool):
    worker = pool.add_worker(1)
    lost = [pool.create(id) for id in ("running", "queued")]
    pool.step()
    pool.create("next")
    pool.redis.delete(*(keys.RECORD + address for address in lost))
    pool.step()
    pool.beat(worker)
    assert pool.deliver() == ["next"]


@pytest.mark.parametrize("unlike", [{"weights": "other"}, {"config": "other"}, {"context": 4095}])
def test_a_reply_that_no_worker_can_continue_blocks_nobody_and_then_fails(pool, unlike):
    first = pool.add_worker(1)
    address = pool.create("begun")
    pool.step()
    first.info.alive = False
    pool.beat(first)
    pool.sweep(address)
    assert "stranded" not in pool.record(address)  # with no worker at all, it waits
    pool.add_worker(1, **unlike)
    pool.create("new")
    assert pool.deliver() == ["new"]
    pool.sweep(address)
    assert pool.record(address)["state"] == "queued"
    pool.age(address, "stranded")
    pool.sweep(address)
    assert "no worker can continue" in pool.last_event(address)["error"]["message"]


def test_a_stranded_reply_has_its_grace_anew_after_a_pause(pool):
    first = pool.add_worker(1)
    address = pool.create("begun")
    pool.step()
    first.info.alive = False
    pool.beat(first)
    pool.add_worker(1, weights="other")
    pool.sweep(address)
    pool.age(address, "stranded")
    pool.redis.hset(keys.RECORD + address, mapping={"unwatched": "pause", "watched": 0})
    pool.redis.hset(keys.SWEEP, mapping={"heard": FOREVER, "excused": 0})
    pool.sweep(address)
    assert pool.record(address)["state"] == "paused"
    pool.redis.hset(keys.RECORD + address, "unwatched", "run")
    pool.run(pool.bus.readmit(address))
    pool.sweep(address)
    assert pool.record(address)["state"] == "queued"


@pytest.mark.parametrize("newer", [False, True])
def test_a_request_with_an_unknown_field_is_left_to_a_newer_worker_or_fails(pool, newer):
    address = pool.create("x")
    request = json.dumps({"messages": [{"role": "user", "content": "Hi", "mood": "new"}]})
    pool.redis.hset(keys.RECORD + address, mapping={"request": request, "version": VERSION + newer})
    old = pool.add_worker(1)
    assert pool.deliver() == []
    pool.beat(old)
    assert not pool.tasks
    if newer:
        pool.add_worker(1, "newer", version=VERSION + 1)
        assert [task[:2] for task in pool.tasks] == [(address, "newer")]
    else:
        assert "messages.0.mood" in pool.last_event(address)["error"]["message"]


@pytest.mark.parametrize("pool", [{"max_queue": 6}], indirect=True)
def test_a_key_under_its_share_is_admitted_to_a_queue_that_another_has_filled(pool):
    for owner, room in [("a", 6), ("b", 3), ("c", 2)]:
        for index in range(room):
            pool.create(str(index), owner)
        with pytest.raises(TokenwireError, match="queue is full"):
            pool.create("more", f"{owner}:another-user")


def test_positions_follow_the_turns_and_are_rounded_far_back(pool):
    flood = [pool.create(str(index), "a") for index in range(300)]
    other = pool.create("x", "b")
    _, reports = pool.run(pool.bus.watch([other, *flood]))
    positions = [report.position for report in reports]
    assert positions[:4] == [2, 1, 3, 4]
    assert positions[1:] == sorted(positions[1:])
    assert len(set(positions)) < 35


@pytest.mark.parametrize("pool", [{"max_queue": 10_000}], indirect=True)
def test_placing_takes_no_more_commands_with_a_longer_queue_or_a_larger_pool(pool):
    def commands_for_one(id):
        before = pool.redis.info("stats")["total_commands_processed"]
        pool.create(id, "a:0", max_tokens=1)
        worker.step()
        assert len(pool.deliver()) == 1
        return pool.redis.info("stats")["total_commands_processed"] - before

    def fill(start, end):
        for index in range(start, end):
            pool.create(str(index), f"{'ab'[index % 2]}:{index % 50}", max_tokens=1)
        pool.deliver()

    worker = pool.add_worker(1)
    fill(0, 100)
    small = min(commands_for_one(id) for id in "abc")
    for _ in range(63):
        pool.add_worker(1)
    fill(100, 1500)
    assert min(commands_for_one(id) for id in "def") <= 1.2 * small


def test_choices_share_one_prompt_and_nothing_unreadable_outlasts_the_end(pool):
    def stored_bytes():
        return sum(map(pool.redis.memory_usage, pool.redis.scan_iter()))

    request, group = Request(prompt="x" * 2**20, max_tokens=1), keys.address("", "call")
    choices = {f"{group}-{seed}": request.model_copy(update={"seed": seed}) for seed in range(4)}
    pool.run(pool.bus.create(MODEL, choices, "digest", "run", group))
    assert 2**20 < stored_bytes() < 2 * 2**20
    worker = pool.add_worker(4)
    pool.deliver()
    assert {claim.address: claim.request for claim, _ in worker.running.values()} == choices
    alone = pool.create("alone", prompt=request.prompt)
    pool.run(pool.bus.stop(alone))
    pool.step()
    assert stored_bytes() < 2**16


def test_a_call_that_is_refused_while_redis_is_frozen_creates_nothing(pool, bare):
    pool.create("known")
    calls = pool.redis.info("commandstats")["cmdstat_evalsha"]["calls"]
    bare.redis.signal(signal.SIGSTOP)
    try:
        with pytest.raises(TokenwireError, match="unavailable"):
            pool.create("refused")
    finally:
        bare.redis.signal(signal.SIGCONT)
    wait_for(lambda: pool.redis.info("commandstats")["cmdstat_evalsha"]["calls"] > calls)
    assert pool.record(keys.address("", "refused")) == {}


@pytest.mark.parametrize("repeated", [False, True])
def test_a_call_whose_answer_was_lost_is_withdrawn_unless_it_was_repeated(
    pool, monkeypatch, repeated
):
    async def lose_the_answer(script, *texts, **arguments):
        reply = await run(script, *texts, **arguments)
        if reply[0] == "created":
            raise RedisUnavailable(TimeoutError())
        return reply

    run, address = pool.bus.run, keys.address("", "x")
    monkeypatch.setattr(pool.bus, "run", lose_the_answer)
    with pytest.raises(RedisUnavailable):
        pool.create("x")
    if repeated:
        pool.create("x")
    pool.sweep()
    pool.add_worker(1)
    assert (pool.deliver(), bool(pool.record(address))) == (["x"] * repeated, repeated)
