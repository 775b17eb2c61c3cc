"""A pool with no models and no Celery: the real scripts, driven by hand as workers drive them."""

import asyncio
import secrets
from collections import deque

from tokenwire.bus import keys
from tokenwire.bus.accounts.account import Account
from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.messages import Update, WorkerInfo
from tokenwire.protocol import encode
from tokenwire.request import Request
from tokenwire.settings import GatewaySettings

MODEL = "stand-in"


class StandIn:
    """A worker whose every step gives each of its generations a token."""

    def __init__(self, bus, send, slots, name=None, **traits):
        name = name or secrets.token_hex(4)
        described = {"weights": "w", "context": 4096, "device": "", "backend": "", "started": 0}
        self.info = WorkerInfo(
            id=name, name=name, model=MODEL, slots=slots, chat_template=True, **described | traits
        )
        self.running = {}  # by fence: the claim, and its log's last seq
        self._bus, self._send, self._leaving = bus, send, set()

    @property
    def ids(self):
        return [keys.id_of(claim.address) for claim, _ in list(self.running.values())]

    def beat(self):
        claims = {fence: claim.address for fence, (claim, _) in self.running.copy().items()}
        self.info.busy = len(claims)
        tasks, leaving = self._bus.heartbeat(self.info, claims)
        self._leaving = set(leaving)
        self._send(tasks)

    def claim(self, address):
        claim = self._bus.claim(address, secrets.token_hex(8), self.info.id, self.info.weights)
        if claim:
            self.running[claim.fence] = claim, claim.seq
        return claim

    def step(self):
        """Returns the addresses that got a token."""
        updates = [self._update(*each) for each in list(self.running.values())]
        served = []
        for update, outcome in zip(updates, self._bus.append(updates), strict=True):
            fence, address = update["fence"], update["address"]
            claim, seq = self.running[fence]
            self.running[fence] = claim, seq + len(update["events"])
            if outcome != "lost":
                served.append(address)
            if outcome != "running":
                del self.running[fence]
                self.refill(address, fence)
        return served

    def refill(self, address, fence):
        self._send(self._bus.place(MODEL, address, fence)[0])

    def _update(self, claim, seq):
        id = keys.id_of(claim.address)
        events, record = [], []
        if seq == 0:
            events.append(encode("started", id=id, seq=1, prompt_tokens=1))
            record = ["prompt_tokens", 1, "weights", self.info.weights]
            record += ["config", self.info.config, "context", self.info.context]
        last = seq + len(events) + 1
        events.append(encode("token", id=id, seq=last, token_id=1234, text=" word"))
        place = {"address": claim.address, "fence": claim.fence, "after": seq}
        update = Update(**place, events=events, tokens=1, record=record)
        if last > (claim.request.max_tokens or self.info.context):
            update["finish"] = "max_length"
        elif claim.fence in self._leaving:
            update["release"] = True
        return update


class HandPool:
    """A gateway's bus and some stand-ins. Tasks wait in `tasks` until they are delivered."""

    def __init__(self, cluster, **settings):
        self.redis, self.workers, self.tasks = cluster.redis.client, {}, deque()
        self._worker_bus, self._runner = cluster.bus, asyncio.Runner()
        self.bus = GatewayBus(GatewaySettings(redis_url=cluster.redis.url, **settings))
        self.run = self._runner.run

    def add_worker(self, slots, name=None, **traits):
        worker = StandIn(self._worker_bus, self.tasks.extend, slots, name, **traits)
        self.workers[worker.info.id] = worker
        self.beat(worker)
        return worker

    def beat(self, worker):
        worker.beat()

    def create(self, id, owner="", unwatched="run", account=None, **fields):
        request = Request(**fields if "messages" in fields else {"prompt": "Hi"} | fields)
        address = keys.address(owner, id)
        created = self.bus.create(
            MODEL, {address: request}, id, unwatched, account=account or Account()
        )
        self.tasks += self.run(created) or []
        return address

    def deliver(self):
        """Returns the ids that were claimed, in order."""
        claimed = []
        while self.tasks:
            address, worker, *_ = self.tasks.popleft()
            if self.workers[worker].claim(address):
                claimed.append(keys.id_of(address))
        return claimed

    def step(self):
        self.deliver()
        return [address for worker in self.workers.values() for address in worker.step()]

    def close(self):
        self.run(self.bus.close())
        self._runner.close()
