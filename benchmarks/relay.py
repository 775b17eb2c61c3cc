"""What one gateway and one Redis can carry, with a stand-in for the workers.

python -m benchmarks.relay
"""

import asyncio
import gc
import json
import re
import resource
import socket
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context

import psutil
import uvloop
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

from tests.support.cluster import Cluster, Gateway
from tokenwire.bus import keys
from tokenwire.bus.messages import Update, WorkerInfo
from tokenwire.bus.worker import WorkerBus
from tokenwire.cli.load import percentiles
from tokenwire.protocol import encode

BATCH = 25  # generations in one step of one worker
WORKER = {"id": "x", "name": "x", "model": "m", "weights": "", "device": "", "backend": ""}
_STAMP = re.compile(rb'"text":"(\d+\.\d+)"')


def publish(url: str, ids: list[str], tokens: int, rate: float) -> float:
    """Appends as workers do, with the time as each token's text. Returns the rate it reached."""
    bus, claims = WorkerBus(url), {id: keys.address("", id) for id in ids}
    info = WorkerInfo(**WORKER, context=0, started=0, slots=0, chat_template=False)
    for id, address in claims.items():
        assert bus.claim(address, id, "outside the pool", "")  # so that it needs no slot
    seqs, turns = dict.fromkeys(ids, 0), cycle(ids)
    started, beat = time.monotonic(), 0
    for step in range(len(ids) * tokens // BATCH):
        time.sleep(max(0, started + step * BATCH / rate - time.monotonic()))
        stamp, updates = f"{time.monotonic():.6f}", []
        for id in islice(turns, BATCH):
            event = encode("token", id=id, seq=seqs[id] + 1, token_id=1, text=stamp)
            update = Update(
                address=claims[id], fence=id, after=seqs[id], events=[event], tokens=1, record=[]
            )
            seqs[id] += 1
            updates.append(update | {"finish": "max_length"} if seqs[id] == tokens else update)
        outcomes = set(bus.append(updates))
        assert outcomes <= {"running", "max_length"}, f"the machine fell behind: {outcomes}"
        # Each batch is a worker, with a heartbeat of its own every 0.4 s.
        while beat < (time.monotonic() - started) / 0.4 * len(ids) / BATCH:
            own = ids[beat * BATCH % len(ids) :][:BATCH]
            bus.heartbeat(info, {id: claims[id] for id in own})
            beat += 1
    return len(ids) * tokens / (time.monotonic() - started)


class Watcher(asyncio.Protocol):
    """A client that only notes when each token came, since it shares the gateway's cores."""

    def __init__(self, port: int, id: str | None, delays: list[float]) -> None:
        self.protocol = ClientProtocol(parse_uri(f"ws://127.0.0.1:{port}/v1/ws"))
        self.id, self.delays = id, delays
        self.ready, self.done = asyncio.Event(), asyncio.Event()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.protocol.send_request(self.protocol.connect())
        transport.writelines(self.protocol.data_to_send())

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        self.delays += [now - float(stamp) for stamp in _STAMP.findall(data)]
        if data.startswith(b"HTTP/1.1 101") and self.id:
            self.protocol.receive_data(data)
            self.protocol.send_text(encode("generate", id=self.id, prompt="x").encode())
            self.transport.writelines(self.protocol.data_to_send())
        elif not self.ready.is_set():
            self.ready.set()
        elif b'"done"' in data:
            self.done.set()


async def connect(port: int, ids: list[str] | list[None], delays: list[float]) -> list[Watcher]:
    watchers, loop = [], asyncio.get_running_loop()
    for id in ids:
        watcher = Watcher(port, id, delays)
        connection = socket.create_connection(("127.0.0.1", port))
        await loop.create_connection(lambda made=watcher: made, sock=connection)
        await watcher.ready.wait()
        watchers.append(watcher)
    return watchers


async def relay(
    cluster: Cluster, gateway: Gateway, pool: ProcessPoolExecutor, streams: int, tokens: int
) -> dict[str, object]:
    ids, delays = [f"{time.monotonic_ns()}-{index}" for index in range(streams)], []
    watchers = await connect(gateway.port, ids, delays)
    await asyncio.sleep(1)
    processes = [psutil.Process(each.pid) for each in (gateway, cluster.redis)]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    work = pool.submit(publish, cluster.redis.url, ids, tokens, 10_000)
    rate = await asyncio.wrap_future(work)
    await asyncio.wait_for(asyncio.gather(*(watcher.done.wait() for watcher in watchers)), 30)
    spent = [sum(p.cpu_times()[:2]) - t for p, t in zip(processes, before, strict=True)]
    for watcher in watchers:
        watcher.transport.abort()
    assert len(delays) == streams * tokens
    return {
        "streams": streams,
        "tokens each": tokens,
        "tokens/s": round(rate),
        "added ms": percentiles(delays),
        "gateway us/token": round(spent[0] / len(delays) * 1e6, 1),
        "redis us/token": round(spent[1] / len(delays) * 1e6, 1),
    }


async def measure(cluster: Cluster, pool: ProcessPoolExecutor) -> None:
    gc.disable()  # or this client's own pauses would count as the gateway's
    gateway = cluster.add_gateway()
    for tokens in (20, 200) * 3:
        info = WorkerInfo(**WORKER, context=0, started=0, slots=0, chat_template=False)
        cluster.bus.heartbeat(info, {})
        print(json.dumps(await relay(cluster, gateway, pool, 1000, tokens)), flush=True)
    idle = await connect(gateway.port, [None] * 10_000, [])
    resident = psutil.Process(gateway.pid).memory_info().rss
    held = sum(not watcher.transport.is_closing() for watcher in idle)
    print(json.dumps({"idle sockets": held, "gateway MB": round(resident / 1e6)}))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with (
        ProcessPoolExecutor(1, get_context("fork")) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        pool.submit(int).result()  # forks now, before there are sockets to inherit
        with Cluster(folder, None, "--appendonly", "yes") as cluster:
            uvloop.run(measure(cluster, pool))


if __name__ == "__main__":
    main()
