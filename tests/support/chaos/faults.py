"""The cluster of a chaos run, and what is done to it. A fault returns once it is mended."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import redis

from tests.support.chaos.clients import WELL_BEHAVED
from tests.support.chaos.hogs import HOG_KEYS, UNSERVED
from tests.support.cluster import Cluster, Gateway, wait_for
from tests.support.proxy import Proxy
from tests.support.sentinel import SentinelGroup
from tokenwire.bus import keys

# These are long, and others go on meanwhile.
GATEWAY_FAULTS = ("kill gateway", "freeze gateway", "cut off gateway")
CELL_FAULTS = ("kill cell", "freeze cell")  # of the second cell
FAILOVERS = ("kill primary", "sentinel failover")  # of the first
FAULTS = ("kill worker", "freeze worker", "terminate worker", "cut sockets", "kill pub/sub")
FAULTS += ("restart redis", *FAILOVERS, *GATEWAY_FAULTS, *CELL_FAULTS)
SMALL_CONTEXT = 128  # which cuts about half of the replies short
_AWAY_SECONDS = 8
_CELL_AWAY_SECONDS = 5  # past the time that new calls have to find the other cell
# Only the process is killed, so what it has written is safe without a wait for the disk.
_DURABLE = {"appendonly": "yes", "appendfsync": "no"}


class Cell(Cluster):
    """One Redis, with its workers."""

    def __init__(self, folder, model, redis=None):
        super().__init__(folder, model, redis=redis)
        self.ailing = threading.Lock()  # a worker can't start while its Redis is away

    def open_addresses(self):
        """Not the hogs', some of which wait for ever."""
        return list(self.open_records("state"))

    def open_records(self, *fields, server=None):
        """Some fields of each well-behaved key's open generations, by its address."""
        client = (server or self.redis).client
        owners = (keys.owner_of(keys.address(name, "")) for name in WELL_BEHAVED)
        addresses = [each for owner in owners for each in client.zrange(keys.OPEN + owner, 0, -1)]
        pipeline = client.pipeline(transaction=False)
        for address in addresses:
            pipeline.hmget(keys.RECORD + address, *fields)
        return dict(zip(addresses, pipeline.execute(), strict=True))

    def is_full(self):
        with suppress(redis.RedisError):
            memory = self.redis.client.info("memory")
            return memory["used_memory"] > 0.95 * memory["maxmemory"]


class Victim(Cell):
    """Three gateways, one of them behind a proxy, over two cells.

    It is itself the first cell: Redis with a replica, and three unlike workers. The second has a
    lone Redis and two workers.
    """

    def __init__(self, folder, model, seed, slots):
        super().__init__(folder, model, redis=SentinelGroup(folder))
        self._rng, self._slots = random.Random(seed), slots
        self.has_failed_over = False
        self.replicated = set()  # the ids and request ids that the last promoted replica had open
        (self.folder / "second").mkdir()
        self.second = Cell(self.folder / "second", model)
        self.cells.append(self.second)

    def populate(self, megabytes):
        for server in (self.redis.primary, self.redis.replica, self.second.redis):
            for name, value in (_DURABLE | {"maxmemory": f"{megabytes}mb"}).items():
                server.client.config_set(name, value)
                server.command += [f"--{name}", value]
        self._line = Proxy(self.redis.primary.port)
        self.processes.append(self._line)
        proxied = f"redis://:{self.redis.password}@127.0.0.1:{self._line.port}"
        first, second = self.redis.url, self.second.redis.url
        urls = (f"{proxied} {second}", f"{first} {second}", f"{second} {first}")
        keys_file = self.folder / "keys.toml"
        tables = (f'[{name}]\nkeys = ["{name}"]\n' for name in WELL_BEHAVED)
        keys_file.write_text("".join(tables) + HOG_KEYS)
        settings = {"keys_file": keys_file, "retention": 3600}
        settings |= {"expected_models": UNSERVED, "max_queue": 100_000}
        self.gateways = [Gateway(self.folder, redis_url=url, **settings) for url in urls]
        self.processes += self.gateways
        self._ailing = {gateway: threading.Lock() for gateway in self.gateways}
        limits = ({}, {"max_batch": self._slots // 2}, {"max_context": SMALL_CONTEXT}, {}, {})
        cells = (self, self, self, self.second, self.second)

        def add_worker(cell, own):
            return cell.add_worker(step_seconds=0.025, **{"max_batch": self._slots} | own)

        with ThreadPoolExecutor(len(cells)) as threads:
            self.workers = dict(zip(threads.map(add_worker, cells, limits), cells, strict=True))
        for gateway in self.gateways:
            gateway.wait_until_up()

    def revive(self):
        """Starts the gateways that have exited with no fault to end them, and returns them."""
        ended = []
        for gateway, ailing in self._ailing.items():
            if gateway.exit_code is not None and ailing.acquire(blocking=False):
                if gateway.exit_code is not None:
                    ended.append(gateway)
                    _restart(gateway)
                ailing.release()
        return ended

    def sound_gateway(self):
        """As a load balancer would choose, which a new connection goes through."""
        sound = [each for each in self.gateways if not self._ailing[each].locked()]
        return random.choice(sound or self.gateways)

    def strike(self, fault):
        if fault in GATEWAY_FAULTS:
            self._strike_gateway(fault)
        elif fault in CELL_FAULTS:
            self._strike_cell(fault)
        elif fault in FAILOVERS:
            self._fail_over(fault)
        elif fault == "kill pub/sub":
            self.redis.client.client_kill_filter(_type="pubsub")
        elif fault == "restart redis":
            _restart_redis(self.redis.primary, self._rng.uniform(0, 1.5))
            self.redis.heal()
        else:
            sound = [worker for worker, cell in self.workers.items() if not cell.ailing.locked()]
            worker = self._rng.choice(sound)
            with self.workers[worker].ailing:
                self._strike_worker(worker, fault)

    def _strike_gateway(self, fault):
        gateway = self.gateways[0] if fault == "cut off gateway" else self.sound_gateway()
        with self._ailing[gateway]:
            if fault == "kill gateway":
                gateway.kill()
                _restart(gateway)
            elif fault == "freeze gateway":
                _freeze(gateway, _AWAY_SECONDS)
            else:
                self._line.hold()
                time.sleep(_AWAY_SECONDS)
                self._line.release()

    def _strike_cell(self, fault):
        server = self.second.redis
        with self.second.ailing:
            if fault == "kill cell":
                _restart_redis(server, _CELL_AWAY_SECONDS)
            else:
                _freeze(server, _CELL_AWAY_SECONDS)

    def _fail_over(self, fault):
        self.has_failed_over = True
        self.redis.lag()
        records = self.open_records("request_id", server=self.redis.replica)
        self.replicated = {*map(keys.id_of, records), *(id for (id,) in records.values())}
        time.sleep(self._rng.choice([0, 0.1, 0.3]))
        self.redis.kill_primary() if fault == "kill primary" else self.redis.fail_over()
        self._line.target = self.redis.primary.port
        self._line.drop()
        self.redis.heal()

    def _strike_worker(self, worker, fault):
        if fault == "freeze worker":
            worker.signal(signal.SIGSTOP)
            # It wakes, with tokens in hand, just as others take over or soon after.
            running, cell = [worker.name, "running"], self.workers[worker]
            wait_for(lambda: running not in cell.open_records("worker", "state").values())
            time.sleep(self._rng.choice([0, 0.05, 0.3]))
            worker.signal(signal.SIGCONT)
            return
        worker.signal(signal.SIGKILL if fault == "kill worker" else signal.SIGTERM)
        worker.wait()
        starts = worker.output.count(" serves ")
        worker.start()
        worker.wait_until(lambda: worker.output.count(" serves ") > starts)


def _freeze(process, seconds):
    process.signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.signal(signal.SIGCONT)


def _restart_redis(server, seconds):
    def is_on_disk():
        info = server.client.info("persistence")
        return not (info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"])

    wait_for(is_on_disk)
    server.kill()
    time.sleep(seconds)
    server.start()


def _restart(gateway):
    gateway.start()
    while not _has_started(gateway):  # it gives up if Redis is down just then
        gateway.start()


def _has_started(gateway):
    with suppress(AssertionError):
        return gateway.wait_until_up()
    # The verdict reports a traceback.
    assert "Redis" in gateway.output.splitlines()[-1] or "Traceback" in gateway.output
    return False
