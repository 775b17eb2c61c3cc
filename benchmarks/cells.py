"""What several cells cost: python -m benchmarks.cells

Redis, placement, Celery's messages and the gateway are real. The engines are the stand-ins of
benchmarks/pool.py, one in each cell. They are slowed down, so that two cores carry 16 cells.
"""

import argparse
import asyncio
import json
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import uvloop
from websockets.asyncio.client import connect

from benchmarks.pool import PROMPT, serve
from tests.support.cluster import Cluster, Gateway, wait_for
from tests.support.stand_ins import MODEL
from tokenwire.bus import keys

REPLY_TOKENS = (50, 150)  # short, so that what cells add to each request weighs heavily


def serve_all(urls: list[str], *pace: float) -> None:
    for url in urls[1:]:
        threading.Thread(target=serve, args=(url, *pace), daemon=True).start()
    serve(urls[0], *pace)


@contextmanager
def pool_of(
    cells: int, slots: int, step: float, limited: bool
) -> Iterator[tuple[Cluster, Gateway]]:
    durable = ("--appendonly", "yes")
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, None, *durable) as pool:
        for _ in range(cells - 1):
            pool.add_cell(*durable)
        engines = get_context("fork").Process(
            target=serve_all, args=(pool.redis_urls.split(), slots, step)
        )
        engines.start()
        try:
            wait_for(lambda: all(cell.bus.workers() for cell in pool.cells))
            yield pool, pool.add_gateway(**({"max_open_per_owner": 10**6} if limited else {}))
        finally:
            engines.kill()


def cpu_seconds(process) -> float:
    """To the nanosecond: psutil's ticks of 10 ms are too coarse for a Redis with little to do."""
    threads = psutil.Process(process.pid).threads()
    paths = (f"/proc/{process.pid}/task/{thread.id}/schedstat" for thread in threads)
    return sum(int(Path(path).read_text().split()[0]) for path in paths) / 1e9


async def ask(gateway: Gateway, lengths: Iterator[int], names_them: bool) -> None:
    """One client, with one request after another. Our own clients choose their ids."""
    async with connect(f"ws://127.0.0.1:{gateway.port}/v1/ws", proxy=None) as socket:
        for length in lengths:
            id = secrets.token_hex(8)
            request = {"type": "generate", "prompt": f"{id} {PROMPT}", "max_tokens": length}
            await socket.send(json.dumps(request | ({"id": id} if names_them else {})))
            while True:
                frame = await socket.recv(decode=False)
                if frame.startswith((b'{"type":"done"', b'{"type":"error"')):
                    break
            assert json.loads(frame).get("finish_reason") == "max_length", frame


def lengths_from(length: int) -> Iterator[int]:
    least, most = REPLY_TOKENS
    while True:
        yield length
        length = least + (length + 37) % (most - least)


def streaming(
    cells: int, streams: int, step: float, seconds: float, limited: bool
) -> dict[str, object]:
    """Redis's CPU for a token, all told, with `streams` for each cell."""

    def read() -> tuple[list[int], float]:
        field = f"tokens completion {MODEL}"
        tokens = [int(cell.redis.client.hget(keys.METRICS, field) or 0) for cell in pool.cells]
        return tokens, sum(cpu_seconds(cell.redis) for cell in pool.cells)

    async def measure() -> tuple[list[int], float]:
        total = cells * streams
        firsts = (1 + index * REPLY_TOKENS[1] // total for index in range(total))
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(ask(gateway, lengths_from(n), True)) for n in firsts]
            await asyncio.sleep(5)
            tokens_before, cpu_before = read()
            await asyncio.sleep(seconds)
            tokens, cpu = read()
            for client in clients:
                client.cancel()
        return [b - a for a, b in zip(tokens_before, tokens, strict=True)], cpu - cpu_before

    with pool_of(cells, streams * 3 // 2, step, limited) as (pool, gateway):
        tokens, cpu = uvloop.run(measure())
    return {
        "cells": cells,
        "tokens/s for a cell": round(sum(tokens) / cells / seconds),
        "redis us/token": round(cpu / sum(tokens) * 1e6, 1),
        "largest share": round(max(tokens) * cells / sum(tokens), 2),
    }


def requests(cells: int, count: int, limited: bool) -> dict[str, object]:
    """CPU for a request of one token, beyond what is used when idle: [gateway, all of Redis]."""

    def read() -> np.ndarray:
        return np.array([cpu_seconds(gateway), sum(cpu_seconds(each.redis) for each in pool.cells)])

    def cost(action) -> tuple[np.ndarray, float]:
        cpu, began = read(), time.monotonic()
        action()
        return read() - cpu, time.monotonic() - began

    async def burst(names_them: bool, count: int) -> None:
        lengths = iter([1] * count)
        await asyncio.gather(*(ask(gateway, lengths, names_them) for _ in range(8)))

    with pool_of(cells, 128, 0.018, limited) as (pool, gateway):
        uvloop.run(burst(True, 32 + 3 * cells))
        cpu, seconds = cost(lambda: time.sleep(2))
        idle = cpu / seconds
        report = {"cells": cells, "idle, % of a core": (100 * idle).round(1).tolist()}
        for name, names_them in (("ms, no id", False), ("ms, own id", True)):
            cpu, seconds = cost(lambda names_them=names_them: uvloop.run(burst(names_them, count)))
            report[name] = ((cpu - idle * seconds) / count * 1000).round(2).tolist()
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=32, help="for each cell")
    parser.add_argument("--step", type=float, default=0.2, help="seconds between tokens")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--limited", action="store_true", help="count max_open over all cells")
    options = parser.parse_args()
    for cells in (1, 16) if options.seconds else ():
        print(
            json.dumps(
                streaming(cells, options.streams, options.step, options.seconds, options.limited)
            ),
            flush=True,
        )
    for cells in (1, 4, 16, 64) if options.requests else ():
        print(json.dumps(requests(cells, options.requests, options.limited)), flush=True)


if __name__ == "__main__":
    main()
