"""The scripts on a real Redis, against a model of what they should do."""

import asyncio
import json
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.support.wire import seqs_of
from tokenwire.bus import keys
from tokenwire.bus.gateway import GatewayBus
from tokenwire.protocol import encode
from tokenwire.request import Request
from tokenwire.settings import GatewaySettings

FOREVER = 2**45


@dataclass(eq=False)
class Expected:
    address: str
    state: str = "queued"
    fence: str | None = None
    events: list = field(default_factory=lambda: ["accepted"])
    watched: bool = True
    stopping: bool = False
    overdue: bool = False
    reason: str | None = None

    def finish(self, reason):
        self.state, self.reason, self.fence = "done", reason, None
        self.events.append("done")

    def settle(self):
        if self.stopping or self.overdue:
            self.finish("user_stopped" if self.stopping else "error")
        elif not self.watched:
            self.state, self.fence = "paused", None
        return self.state in ("queued", "running")


class Bus(RuleBasedStateMachine):
    """Time passes only when a rule says so: after each, the clocks in the records are reset."""

    generations, claims = Bundle("generations"), Bundle("claims")

    def __init__(self, cluster, reader, run):
        super().__init__()
        self.redis, self.writer, self.reader, self.run = (
            cluster.redis.client,
            cluster.bus,
            reader,
            run,
        )
        self.redis.flushall()
        self.all, self.counter = [], 0

    def fresh(self):
        self.counter += 1
        return f"n{self.counter}"

    @rule(target=generations)
    def create(self):
        g = Expected(keys.address("", self.fresh()))
        arguments = ("model", {g.address: Request(prompt="x")}, "digest", "pause")
        assert self.run(self.reader.create(*arguments)) == []
        assert self.run(self.reader.create(*arguments)) is None
        self.all.append(g)
        return g

    @rule(target=claims, g=generations)
    def claim(self, g):
        fence = self.fresh()
        claim = self.writer.claim(g.address, fence, "worker", "weights")
        if g.state == "queued" and g.settle():
            g.state, g.fence = "running", fence
            assert [json.loads(event)["type"] for event in claim.events] == g.events[1:]
            assert self.writer.claim(g.address, fence, "worker", "weights") == claim
        else:
            assert claim is None
        return g, fence

    @rule(claim=claims, count=st.integers(0, 2), twice=st.booleans(), end=st.sampled_from([None] * 4 + ["finish", "release", "gap"]))  # fmt: skip
    def append(self, claim, count, twice, end):
        g, fence = claim
        names = [self.fresh() for _ in range(count)]
        update = {"address": g.address, "fence": fence, "tokens": count, "record": []}
        update |= {"after": len(g.events) - 1 + (end == "gap"), "release": end == "release"}
        update |= {"events": [encode(name) for name in names]}
        update |= {"finish": "eos_token"} if end == "finish" else {}
        outcome = self.writer.append([update] * (1 + twice))[0]
        if g.fence != fence:
            assert outcome == "lost"
            return
        g.events += names * (end != "gap")
        if end in ("finish", "gap"):
            g.finish("eos_token" if end == "finish" else "error")
        elif g.settle() and end == "release":
            g.state, g.fence = "queued", None
        assert outcome == (g.reason or g.state)

    @rule(g=generations)
    def stop(self, g):
        g.stopping = g.state != "done"
        if g.state in ("queued", "paused"):
            g.settle()
        assert self.run(self.reader.stop(g.address)) == g.state

    @rule(g=generations)
    def attach(self, g):
        tasks, progress = self.run(self.reader.readmit(g.address))
        assert tasks == []
        g.watched, g.state = True, "queued" if g.state == "paused" else g.state
        assert progress[:2] == (g.state, len(g.events) - 1)

    @rule(g=generations, what=st.sampled_from(["watch", "watch", "deadline"]))
    def lapse(self, g, what):
        g.watched, g.overdue = g.watched and what != "watch", g.overdue or what == "deadline"

    @rule(g=generations)
    def expire(self, g):
        if g.state == "done" or (g.state == "paused" and not g.overdue):
            return
        for due in (keys.DUE, keys.WAITS):
            self.redis.zadd(due, {g.address: 0}, xx=True)
        self.redis.hset(keys.SWEEP, mapping={"ran": FOREVER, "grace": 0})
        assert self.run(self.reader.sweep()) == []
        if g.settle():
            g.state, g.fence = "queued", None

    @invariant()
    def redis_agrees(self):
        def addresses(*states):
            return {g.address for g in self.all if g.state in states}

        for g in self.all:
            record = self.redis.hgetall(keys.RECORD + g.address)
            log = self.redis.xrange(keys.LOG + g.address)
            assert [type for _, fields in log for type in fields] == g.events
            assert [int(id.partition("-")[0]) for id, _ in log] == list(range(len(g.events)))
            assert (record["state"], record.get("finish_reason")) == (g.state, g.reason)
            assert int(record.get("completion_tokens", 0)) == len(g.events) - 1 - bool(g.reason)
            clocks = {"watched": FOREVER * g.watched} | ({"deadline": 1} if g.overdue else {})
            self.redis.hset(keys.RECORD + g.address, mapping=clocks)
            for due in (keys.DUE, keys.WAITS):
                self.redis.zadd(due, {g.address: FOREVER}, xx=True)
        self.redis.delete(keys.SWEEP)
        owner = keys.address("", "").rstrip(".")
        assert set(self.redis.zrange(keys.QUEUE + "model", 0, -1)) == addresses("queued")
        assert set(self.redis.zrange(keys.OPEN + owner, 0, -1)) == addresses("queued", "running")
        due, waits = (set(self.redis.zrange(key, 0, -1)) for key in (keys.DUE, keys.WAITS))
        assert due | waits == addresses("queued", "running", "paused")
        assert not due & waits
        assert addresses("running") <= due
        for key in self.redis.scan_iter():
            assert key.startswith(keys.VERSION)
            assert self.redis.pttl(key) > 0


def test_the_scripts_as_a_state_machine(cluster):
    with asyncio.Runner() as runner:
        reader = GatewayBus(GatewaySettings(redis_url=cluster.redis.url))
        budget = settings(max_examples=40, stateful_step_count=30)
        run_state_machine_as_test(lambda: Bus(cluster, reader, runner.run), settings=budget)
        runner.run(reader.close())


def test_an_append_that_fails_half_way_spares_its_batch_and_can_still_end(cluster):
    bus, addresses = cluster.bus, [keys.address("", id) for id in ("broken", "sound")]
    with asyncio.Runner() as runner:
        reader = GatewayBus(GatewaySettings(redis_url=cluster.redis.url))
        for address in addresses:
            runner.run(reader.create("model", {address: Request(prompt="x")}, "digest", "run"))
            assert bus.claim(address, "fence", "worker", "")
        update = {"fence": "fence", "after": 0, "tokens": 1, "events": [encode("started", seq=1)]}
        updates = [
            update | {"address": address, "record": ["tail", value]}
            for address, value in zip(addresses, (None, '"text":""'), strict=True)
        ]
        assert bus.append(updates) == ["lost", "running"]
        assert bus.append(
            [updates[0] | {"after": 1, "events": [], "record": [], "finish": "error"}]
        ) == ["error"]
        log = runner.run(reader.page(addresses[0], 0))
        assert seqs_of([json.loads(entry.event) for entry in log]) == [0, 1, 2]
        runner.run(reader.close())
