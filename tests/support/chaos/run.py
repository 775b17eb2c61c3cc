"""Deals the faults while the clients stream."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import aiohttp
import redis

from tests.support.chaos.clients import KINDS, STREAM_SECONDS, Clients, new_stream
from tests.support.chaos.faults import CELL_FAULTS, FAILOVERS, FAULTS, GATEWAY_FAULTS, Victim
from tests.support.chaos.hogs import HOGS, Hogs
from tests.support.chaos.verdict import Verdict


class Chaos:
    """One run. Each kind of client has the same share of `clients`."""

    def __init__(self, seed, clients, kinds_of_fault=FAULTS + HOGS):
        self.streams, self.faults, self.seconds = [], Counter(), Counter()
        self._seed, self._clients, self._kinds_of_fault = seed, clients, kinds_of_fault
        self._rng, self._seeds = random.Random(seed), count(seed * 10**6)
        self._open, self._workers = {}, defaultdict(set)
        self._over, self._exited = False, []
        self._spans = []  # each fault but the hogs, with when it began and when it was mended

    @property
    def moved(self):
        """How many replies were seen running on more than one worker."""
        return sum(len(names) > 1 for names in list(self._workers.values()))

    def run(self, folder, model, faults, streams=0, moved=0):
        """Goes on until there have been at least this many of each. Returns the verdict."""
        with Victim(folder, model, self._seed, self._clients) as self._cluster:
            # All well-behaved replies stay for the verdict, and must fit in their keys' shares.
            self._cluster.populate(megabytes=40 + faults // 4)
            asyncio.run(self._run(faults, streams, moved))
            self._exited += self._cluster.revive()
            verdict = Verdict(self._cluster, self.streams, self._spans)
            verdict.problems += self.hogs.problems
            for cell in self._cluster.cells:
                cell.wait_until_idle()
            for process in (*self._cluster.gateways, *self._cluster.workers):
                if process.exit_code is not None or process in self._exited:
                    verdict.problems.append(f"{process.log.name}: exited by itself")
            for gateway in self._cluster.gateways:
                if "Traceback" in gateway.output:
                    verdict.problems.append(f"{gateway.log.name}: holds a traceback")
        return verdict

    async def _run(self, faults, streams, moved):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(16))
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with (
            aiohttp.ClientSession(connector=connector) as session,
            asyncio.TaskGroup() as group,
        ):
            clients = Clients(session, lambda: self._cluster.sound_gateway().url)
            self.hogs = Hogs(session, self._cluster)
            for number in range(self._clients):
                group.create_task(self._stream(clients, KINDS[number % len(KINDS)]))
            group.create_task(self._observe())
            async with asyncio.timeout(STREAM_SECONDS):  # or the first fault would hit nothing
                while len(self._workers) < self._clients:
                    await asyncio.sleep(0.1)
            plan, lasting = [], {}
            for _ in range(4 * faults):
                enough = self.faults.total() >= faults and len(self.streams) >= streams
                if enough and self.moved >= moved:
                    break
                plan = plan or self._rng.sample(self._kinds_of_fault, len(self._kinds_of_fault))
                fault = plan.pop()
                self.faults[fault] += 1
                if fault not in HOGS:
                    await asyncio.sleep(self._rng.uniform(0.05, 0.4))
                for earlier in CELL_FAULTS if fault in CELL_FAULTS else [fault]:
                    if earlier in lasting:
                        await lasting[earlier]
                if fault in GATEWAY_FAULTS + CELL_FAULTS + HOGS:
                    lasting[fault] = group.create_task(self._strike(fault))
                elif fault == "cut sockets":
                    clients.cut()
                else:
                    await self._strike(fault)
            await asyncio.gather(*(task for fault, task in lasting.items() if fault in HOGS))
            self._over = True

    async def _strike(self, fault):
        began, already, first = time.time(), list(self._open.values()), len(self.streams)
        unanswered = [stream for stream in already if not stream.frames]
        if fault in HOGS:
            await self.hogs.strike(fault)
        else:
            await asyncio.to_thread(self._cluster.strike, fault)
            self._spans.append((fault, began, time.time()))
        self.seconds[fault] += time.time() - began
        if fault in FAILOVERS:
            for stream in already + self.streams[first:]:
                stream.exposed = True
            for stream in unanswered + self.streams[first:]:
                stream.unreplicated |= stream.name not in self._cluster.replicated

    async def _observe(self):
        while not self._over:
            await asyncio.sleep(0.1)
            self._exited += await asyncio.to_thread(self._cluster.revive)
            for cell in self._cluster.cells:
                with suppress(redis.RedisError):
                    fields = ("worker", "state", "first_token")
                    records = await asyncio.to_thread(cell.open_records, *fields)
                    for address, (worker, state, has_begun) in records.items():
                        if state == "running" and has_begun:
                            self._workers[address, cell].add(worker)

    async def _stream(self, clients, kind):
        while not self._over:
            seed = next(self._seeds)
            stream = self._open[seed] = new_stream(kind, seed)
            self.streams.append(stream)
            try:
                async with asyncio.timeout(STREAM_SECONDS):
                    await clients.follow(stream)
            except TimeoutError:
                stream.error = "no end"
            del self._open[seed]
            if stream.error:
                await asyncio.sleep(0.5)  # or an outage would be counted hundreds of times
