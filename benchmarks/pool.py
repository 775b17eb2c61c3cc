"""What a large pool costs Redis and a gateway: python -m benchmarks.pool

Redis, placement, Celery's messages and the gateway are real. The engines are stand-ins that give
each of 128 streams a token every 18 ms, which is about the pace of an H100 with an 8B model.
"""

import argparse
import asyncio
import base64
import json
import tempfile
import threading
import time
from multiprocessing import get_context
from statistics import median

import psutil
import redis
import uvloop
from websockets.asyncio.client import connect

from tests.support.cluster import Cluster, Gateway, wait_for
from tests.support.stand_ins import HandPool, StandIn
from tokenwire.bus import keys
from tokenwire.bus.tasks.queues import TaskSender, celery_app
from tokenwire.bus.worker import WorkerBus
from tokenwire.cli.load import percentiles

SLOTS, STEP_SECONDS, BEAT_SECONDS = 128, 0.018, 0.4
GPU_PACE = SLOTS / STEP_SECONDS
REPLY_TOKENS, PROMPT = (250, 750), "word " * 800


def script_microseconds(client: redis.Redis) -> int:
    return client.info("commandstats")["cmdstat_evalsha"]["usec"]


def placement(workers: int, waiting: int, samples: int = 200) -> dict[str, object]:
    """Redis's time to accept one request, and to give a freed slot to the next, in a full pool."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder, None, "--appendonly", "yes") as cluster,
    ):
        pool, made = HandPool(cluster, max_queue=10**6), 0

        def create() -> None:
            nonlocal made
            made += 1
            owner = f"key-{made % 10}:user-{made % 997}"
            pool.create(str(made), owner, prompt=f"{made} {PROMPT}", max_tokens=1)

        def timed(action, *arguments) -> int:
            before = script_microseconds(pool.redis)
            action(*arguments)
            return script_microseconds(pool.redis) - before

        for _ in range(waiting + 2 * workers):
            create()
        members = [pool.add_worker(2) for _ in range(workers)]
        costs: dict[str, list[int]] = {"accept": [], "place": [], "claim": []}
        for sample in range(samples):
            if sample % 10 == 0:
                for member in members:
                    member.beat()
                pool.deliver()
            worker = members[sample % workers]
            costs["accept"].append(timed(create))
            claim, _ = worker.running.pop(next(iter(worker.running)))
            pool.run(pool.bus.erase(claim.address))
            costs["place"].append(timed(worker.refill, claim.address, claim.fence))
            assert len(pool.tasks) == 1
            costs["claim"].append(timed(pool.deliver))
        pool.close()
    spent = {f"{name} us": round(median(values)) for name, values in costs.items()}
    return {"workers": workers, "waiting": waiting, **spent}


def serve(url: str, slots: int, step_seconds: float = STEP_SECONDS) -> None:
    """One stand-in, with a thread each for its queue, its heartbeat and its engine."""
    worker = StandIn(WorkerBus(url), TaskSender(celery_app(url)).send, slots)
    client = redis.from_url(url)

    def consume() -> None:
        while True:
            if popped := client.brpop([keys.TASKS + worker.info.id], 1):
                (address,), *_ = json.loads(base64.b64decode(json.loads(popped[1])["body"]))
                worker.claim(address)

    def every(seconds: float, action) -> None:
        while True:
            began = time.monotonic()
            action()
            time.sleep(max(0, began + seconds - time.monotonic()))

    threading.Thread(target=consume, daemon=True).start()
    threading.Thread(target=every, args=(BEAT_SECONDS, worker.beat), daemon=True).start()
    every(step_seconds, lambda: worker.running and worker.step())


def serve_many(url: str, workers: int, slots: int) -> None:
    for _ in range(workers - 1):
        threading.Thread(target=serve, args=(url, slots), daemon=True).start()
    serve(url, slots)


async def chat(gateway: Gateway, index: int, streams: int, totals: dict) -> None:
    """One client, with one request after another. Their lengths keep the clients out of step."""
    least, most = REPLY_TOKENS
    length = 1 + index * most // streams
    async with connect(f"ws://127.0.0.1:{gateway.port}/v1/ws", proxy=None) as socket:
        while True:
            request = {"type": "generate", "prompt": f"{index} {PROMPT}", "max_tokens": length}
            await socket.send(json.dumps(request))
            while True:
                frame = await socket.recv(decode=False)
                if frame.startswith(b'{"type":"token"'):
                    totals["tokens"] += 1
                elif (event := json.loads(frame))["type"] in ("done", "error"):
                    break
            assert event.get("finish_reason") == "max_length", event
            totals["waits"].append(event["timings"]["queue_ms"] / 1000)
            length = least + (length + 137) % (most - least)


async def load(cluster: Cluster, gateway: Gateway, streams: int, seconds: float) -> dict:
    totals = {"tokens": 0, "waits": []}
    processes = [psutil.Process(each.pid) for each in (cluster.redis, gateway)]
    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(chat(gateway, i, streams, totals)) for i in range(streams)]
        await asyncio.sleep(3)
        totals.update(tokens=0, waits=[])
        before = [sum(process.cpu_times()[:2]) for process in processes]
        await asyncio.sleep(seconds)
        spent = [sum(p.cpu_times()[:2]) - t for p, t in zip(processes, before, strict=True)]
        for client in clients:
            client.cancel()
    report = {
        "tokens/s": round(totals["tokens"] / seconds),
        "wait ms": percentiles(totals["waits"]),
    }
    for name, cpu in zip(("redis", "gateway"), spent, strict=True):
        report[f"{name} us/token"] = round(cpu / totals["tokens"] * 1e6, 1)
        report[f"GPUs for a {name} core"] = round(totals["tokens"] / cpu / GPU_PACE, 1)
    return report


def streaming(workers: int, slots: int, seconds: float) -> dict[str, object]:
    """Everything counts: tokens, requests, heartbeats, watching and the sweep."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder, None, "--appendonly", "yes") as cluster,
    ):
        gateway = cluster.add_gateway()
        arguments = (cluster.redis.url, workers, slots)
        engines = get_context("fork").Process(target=serve_many, args=arguments)
        engines.start()
        try:
            wait_for(lambda: len(cluster.bus.workers()) == workers)
            report = uvloop.run(load(cluster, gateway, workers * slots, seconds))
        finally:
            engines.kill()
    return {"workers": workers, "slots": slots, **report}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=2, help="as many as this machine can play")
    parser.add_argument("--seconds", type=float, default=12)
    options = parser.parse_args()
    for waiting in (100, 10_000):
        print(json.dumps(placement(64, waiting)), flush=True)
    print(json.dumps(streaming(options.gpus, SLOTS, options.seconds)), flush=True)


if __name__ == "__main__":
    main()
