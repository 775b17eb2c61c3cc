"""Whatever happens to jobs and workers, placement's books agree with the records."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.support.stand_ins import MODEL
from tokenwire.bus import keys

OWNERS = ["a", "a:x", "a:y", "b"]
INDEX = st.integers(0, 30)


class Placement(RuleBasedStateMachine):
    def __init__(self, pool):
        super().__init__()
        pool.redis.flushall()
        pool.workers.clear()
        pool.tasks.clear()
        self.pool, self.addresses = pool, []
        self.add_worker(2)
        for owner in OWNERS:
            self.create(owner, 3)

    def pick(self, items, index):
        return list(items)[index % len(items)]

    @rule(slots=st.integers(1, 2))
    def add_worker(self, slots):
        self.pool.add_worker(slots)

    @rule(owner=st.sampled_from(OWNERS), length=st.integers(1, 4))
    def create(self, owner, length):
        self.addresses.append(self.pool.create(str(len(self.addresses)), owner, max_tokens=length))

    @rule()
    def step(self):
        self.pool.step()

    @rule(index=INDEX, how=st.sampled_from(["stop", "erase"]))
    def end(self, index, how):
        self.pool.run(getattr(self.pool.bus, how)(self.pick(self.addresses, index)))

    @rule(index=INDEX, change=st.sampled_from([{}, {"draining": True}, {"alive": False}]))
    def beat(self, index, change):
        worker = self.pick(self.pool.workers.values(), index)
        vars(worker.info).update(change)
        self.pool.beat(worker)
        if not worker.info.alive:
            worker.running.clear()
            live = [task for task in self.pool.tasks if task.worker != worker.info.id]
            self.pool.tasks.clear()
            self.pool.tasks += live

    @rule(index=INDEX, lapses=st.booleans())
    def sweep(self, index, lapses):
        address = self.pick(self.addresses, index)
        if self.pool.record(address):
            self.pool.age(address, "queued_at")  # so that it may preempt another
        self.pool.sweep(*[address] * lapses)

    @invariant()
    def the_books_agree(self):
        def members(key):
            return set(redis.zrange(key, 0, -1))

        redis = self.pool.redis
        records = {address: self.pool.record(address) for address in self.addresses}
        running = {a: r["holder"] for a, r in records.items() if r.get("state") == "running"}
        reserved = {a: r["reserved"] for a, r in records.items() if "reserved" in r}
        queued = {a for a, r in records.items() if r.get("state") == "queued"}
        for id, worker in self.pool.workers.items():
            own = {a for held in (running, reserved) for a in held if held[a] == id}
            assert redis.smembers(keys.SLOTS + id) == own
            assert len(own) <= worker.info.slots
        waiting, first = members(keys.QUEUE + MODEL), members(keys.FIRST + MODEL)
        assert queued - set(reserved) <= waiting <= queued
        holding = set(running) | queued - waiting
        for tag_of in (keys.tenant_of, keys.owner_of):
            for tag in set(map(tag_of, self.addresses)):
                own = {address for address in self.addresses if tag_of(address) == tag}
                assert members(f"{keys.HOLDS}{tag}:{MODEL}") == own & holding
                assert members(f"{keys.LINE}{tag}:{MODEL}") == own & waiting - first
        assert members(f"{keys.TURNS}:{MODEL}") == set(map(keys.tenant_of, waiting - first))
        assert members(f"{keys.HOLDERS}:{MODEL}") == set(map(keys.tenant_of, holding))


def test_slots_and_shares_as_a_state_machine(pool):
    budget = settings(max_examples=25, stateful_step_count=25)
    run_state_machine_as_test(lambda: Placement(pool), settings=budget)
