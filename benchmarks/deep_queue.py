"""What a deep queue and a refusal cost everybody else: python -m benchmarks.deep_queue

Background generations wait for a model whose one worker, a stand-in, is full. Another model has
two real workers, and the one that runs a stream is killed.
"""

import argparse
import asyncio
import tempfile
import threading
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.pool import script_microseconds
from tests.support.cluster import Cluster
from tests.support.models import save_model
from tests.support.stand_ins import MODEL, HandPool
from tokenwire.bus import keys
from tokenwire.errors import TokenwireError
from tokenwire.request import Request


def fill(pool: HandPool, waiting: int) -> None:
    async def call(index: int) -> None:
        group = keys.address(f"key-{index % 10}:user-{index % 997}", str(index))
        choices = dict.fromkeys((f"{group}-{n}" for n in range(100)), Request(prompt="Hi"))
        await pool.bus.create(MODEL, choices, "digest", "run", group)

    async def calls() -> None:
        for start in range(0, waiting // 100, 2):
            await asyncio.gather(call(start), call(start + 1))

    pool.run(calls())


def idle_share(cluster: Cluster, seconds: float = 13) -> float:
    def used() -> float:
        cpu = cluster.redis.client.info("cpu")
        return cpu["used_cpu_sys"] + cpu["used_cpu_user"]

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def refusal_microseconds(pool: HandPool) -> int:
    before = script_microseconds(pool.redis)
    with suppress(TokenwireError):
        pool.create("large", "key-0", prompt="x" * 8 * 10**6)
        raise AssertionError("the queue should be full")
    return script_microseconds(pool.redis) - before


def page_milliseconds(pool: HandPool, gateway, **query: object) -> float:
    """Redis's time for a page of the operator's list, with the sweeps that ran meanwhile."""
    costs = []
    for _ in range(9):
        before = script_microseconds(pool.redis)
        gateway.http.get("/v1/admin/generations", params=query).raise_for_status()
        costs.append(script_microseconds(pool.redis) - before)
    return median(costs) / 1000


def longest_pause(gateway, workers) -> float:
    times = []
    with gateway.client().generate("Hi", model="tiny", max_tokens=100, ignore_eos=True) as stream:
        for _ in stream:
            times.append(time.monotonic())
            if len(times) == 10:
                workers[gateway.generation(stream.id)["worker"]].kill()
    return max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, default=100_000)
    waiting = parser.parse_args().waiting
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder, save_model(Path(folder) / "model")) as cluster,
    ):
        pool, done = HandPool(cluster, max_queue=waiting), threading.Event()
        gateway = cluster.add_gateway()
        print(f"none waiting, and no worker: {idle_share(cluster, 5):.2%} of Redis's core")
        fill(pool, waiting)
        refusals = [refusal_microseconds(pool) for _ in range(9)]
        print(f"a refused request of 8 MB: {median(refusals)} us of Redis's time")
        full = pool.add_worker(8)
        pool.deliver()

        def beat() -> None:
            while not done.wait(0.4):
                full.beat()

        threading.Thread(target=beat, daemon=True).start()
        print(f"{waiting} waiting: {idle_share(cluster):.2%} of Redis's core")
        for query in ({}, {"limit": 200}, {"subject": "nobody"}):
            print(f"a page of ps, {query}: {page_milliseconds(pool, gateway, **query):.1f} ms")
        workers = {name: cluster.add_worker(name=name, step_seconds=0.02) for name in "ab"}
        print(f"a killed worker's stream pauses for {longest_pause(gateway, workers):.2f} s")
        done.set()
        pool.close()


if __name__ == "__main__":
    main()
