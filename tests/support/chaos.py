"""Streams without pause through a cluster that is broken again and again, by a seeded plan."""

import asyncio
import json
import random
import re
import signal
import time
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import redis
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from tests.support import local
from tests.support.cluster import wait_for
from tests.support.wire import ids_of, seqs_of, text_of
from tokenwire.bus import keys

REDIS_OPTIONS = ("--appendonly", "yes", "--appendfsync", "always")
FAULTS = ["kill worker", "freeze worker", "terminate worker", "kill gateway", "cut sockets"]
FAULTS += ["kill pub/sub", "restart redis"]
_STREAM_SECONDS = 120


@dataclass
class Stream:
    id: str
    request: dict
    frames: list = field(default_factory=list)  # all that came, with no cleaning up
    workers: set = field(default_factory=set)  # those seen to add tokens to it


def request_for(seed):
    rng = random.Random(seed)
    prompt = [rng.randrange(3, 259) for _ in range(rng.randrange(2, 60))]
    request = {"prompt": prompt, "seed": seed, "max_tokens": rng.randrange(30, 90)}
    extras = [{}, {"top_p": 0.9}, {"repetition_penalty": 1.3}, {"stop": ["red!", " EN?"]}]
    return request | {"ignore_eos": True} | rng.choice([*extras, {"regex": "[a-zé日 ]{200}"}])


class Chaos:
    def __init__(self, cluster, seed, clients):
        self.cluster, self.rng, self.clients = cluster, random.Random(seed), clients
        self.gateways = [cluster.add_gateway(retention=3600) for _ in range(2)]
        self.workers = [cluster.add_worker(step_seconds=0.025, max_batch=clients) for _ in range(3)]
        self.streams, self.faults, self.problems = [], Counter(), []
        self._seeds, self._sockets, self._open, self._over = count(seed * 10**6), set(), {}, False

    def run(self, faults, streams=0, moved=0):
        """Goes on until there have been at least this many of each."""
        asyncio.run(self._run(faults, streams, moved))
        # Two writers of one reply write the same tokens, so only their own logs give them away.
        logs = "".join(worker.output for worker in self.workers)
        finishers = Counter(re.findall(r"(chaos-\d+) outcome=(?:max_length|stop_seq|eos)", logs))
        self.problems += [f"{id}: written by two workers" for id, n in finishers.items() if n > 1]
        model = local.load(self.cluster.model, threads=1, max_batch=64)
        for start in range(0, len(self.streams), 64):
            some = self.streams[start : start + 64]
            for stream, unbroken in zip(
                some, local.run(model, *(s.request for s in some)), strict=True
            ):
                self._judge(stream, unbroken)
        return self

    @property
    def moved(self):
        return sum(len(stream.workers) > 1 for stream in self.streams)

    def _judge(self, stream, unbroken):
        frames = stream.frames
        log = self.cluster.redis.client.xrange(keys.LOG + keys.address("", stream.id))
        checks = {
            "the log holds something else": [json.loads(e["event"]) for _, e in log] == frames,
            "seq has a gap, a repeat or a swap": seqs_of(frames) == list(range(len(frames))),
            "not exactly one done": [f["type"] for f in frames].count("done") == 1,
            "another finish": frames and frames[-1].get("finish_reason") == unbroken.finish,
            "other tokens": ids_of(frames) == unbroken.ids,
            "other text": text_of(frames) == unbroken.text,
        }
        self.problems += [
            f"{stream.id}: {problem}" for problem, holds in checks.items() if not holds
        ]

    async def _run(self, faults, streams, moved):
        clients = [asyncio.create_task(self._client()) for _ in range(self.clients)]
        observer, plan = asyncio.create_task(self._observe()), []
        for _ in range(4 * faults):
            enough = self.faults.total() >= faults and len(self.streams) >= streams
            if self.problems or (enough and self.moved >= moved):
                break
            await asyncio.sleep(self.rng.uniform(0.3, 0.9))
            plan = plan or self.rng.sample(FAULTS, len(FAULTS))
            self.faults[plan[-1]] += 1
            await self._strike(plan.pop())
        self._over = True
        await asyncio.gather(*clients)
        observer.cancel()

    async def _strike(self, fault):
        if fault == "cut sockets":
            for socket in list(self._sockets)[::2]:
                socket.transport.abort()
        else:
            await asyncio.to_thread(self._strike_process, fault)

    def _strike_process(self, fault):
        cluster = self.cluster
        if fault == "kill pub/sub":
            cluster.redis.client.client_kill_filter(_type="pubsub")
        elif fault == "restart redis":
            cluster.redis.kill()
            time.sleep(self.rng.uniform(0, 1.5))
            cluster.redis.start()
        elif fault == "kill gateway":
            gateway = self.rng.choice(self.gateways)
            gateway.kill()
            gateway.start()
            gateway.wait_until_up()
        else:
            worker = max(self.workers, key=lambda w: getattr(cluster.info(w), "busy", -1))
            if fault == "freeze worker":
                worker.signal(signal.SIGSTOP)
                # It wakes, with tokens in hand, just as others take over or soon after.
                wait_for(lambda: self._has_lost_its_streams(worker), interval=0.02)
                time.sleep(self.rng.choice([0, 0.05, 0.3]))
                worker.signal(signal.SIGCONT)
                return
            worker.signal(signal.SIGKILL if fault == "kill worker" else signal.SIGTERM)
            worker.wait()
            starts = worker.output.count(" serves ")
            worker.start()
            worker.wait_until(lambda: worker.output.count(" serves ") > starts)

    def _has_lost_its_streams(self, worker):
        records = [self.cluster.record(stream.id) for stream in list(self._open.values())]
        return not any(r.get("worker") == worker.name and r["state"] == "running" for r in records)

    async def _observe(self):
        seen = {}
        while True:
            await asyncio.sleep(0.05)
            with suppress(redis.RedisError):
                streams, pipeline = list(self._open.values()), self.cluster.redis.client.pipeline()
                for stream in streams:
                    record = keys.RECORD + keys.address("", stream.id)
                    pipeline.hmget(record, "worker", "completion_tokens")
                for stream, now in zip(
                    streams, await asyncio.to_thread(pipeline.execute), strict=True
                ):
                    worker, tokens = seen.get(stream.id, (None, None))
                    if worker and worker == now[0] and tokens != now[1]:
                        stream.workers.add(worker)
                    seen[stream.id] = now

    async def _client(self):
        while not self._over:
            seed = next(self._seeds)
            stream = self._open[seed] = Stream(f"chaos-{seed}", request_for(seed))
            self.streams.append(stream)
            try:
                async with asyncio.timeout(_STREAM_SECONDS):
                    while not await self._follow(stream, random.choice(self.gateways)):
                        await asyncio.sleep(0.05)
            except TimeoutError:
                self.problems.append(f"{stream.id}: never ended")
            del self._open[seed]

    async def _follow(self, stream, gateway):
        """One connection. Returns whether the stream is over."""
        command = {"type": "generate", **stream.request}
        if stream.frames:
            crc = zlib.crc32(text_of(stream.frames).encode())
            command = {"type": "attach", "after": stream.frames[-1]["seq"], "crc": crc}
        with suppress(OSError, WebSocketException):
            async with connect(f"ws://127.0.0.1:{gateway.port}/v1/ws", proxy=None) as socket:
                self._sockets.add(socket)
                try:
                    return await self._read(stream, socket, command)
                finally:
                    self._sockets.discard(socket)
        return bool(stream.frames) and stream.frames[-1]["type"] == "done"

    async def _read(self, stream, socket, command):
        await socket.send(json.dumps(command | {"id": stream.id}))
        async for frame in (json.loads(text) async for text in socket):
            if "seq" in frame:
                stream.frames.append(frame)
            if frame["type"] == "done":
                # Anything that is sent after it comes before the answer to this.
                await socket.send("{}")
            elif frame["type"] == "error":
                if frame["code"] not in ("unavailable", "invalid_request"):
                    self.problems.append(f"{stream.id}: {frame['code']}")
                return frame["code"] != "unavailable"
        return False
