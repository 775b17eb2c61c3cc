"""Stand-ins for workers, in a pool where a test decides what is due."""

import json

from tests.support.stand_ins import MODEL, HandPool
from tokenwire.bus import keys

FOREVER = 2**45


class TimelessPool(HandPool):
    """No heartbeat or lease lapses unless a test says so, however slow the machine."""

    def beat(self, worker):
        worker.beat()
        if worker.info.alive:
            self.redis.hset(keys.MEMBER + worker.info.id, "alive_until", FOREVER)
            self.redis.zadd(keys.WORKERS, {worker.info.id: FOREVER})
            self.redis.zadd(keys.LANES, {MODEL: FOREVER})

    def sweep(self, *due):
        for key in (keys.DUE, keys.WAITS):
            for address in self.redis.zrange(key, 0, -1):
                self.redis.zadd(key, {address: 0 if address in due else FOREVER})
        self.redis.hset(keys.SWEEP, mapping={"ran": FOREVER, "grace": 0, "round": 0})
        self.redis.hdel(f"{keys.SHARE}:{MODEL}", "search_at")
        self.tasks += self.run(self.bus.sweep())

    def age(self, address, field):
        self.redis.hincrby(keys.RECORD + address, field, -60_000)

    def record(self, address):
        return self.redis.hgetall(keys.RECORD + address)

    def order_of_starts(self):
        started = []
        while claimed := self.deliver():
            started += claimed
            self.step()
        return started

    def last_event(self, address):
        return json.loads(self.run(self.bus.page(address, 0))[-1].event)
