"""CPU time for each token in an upstream worker, a gateway and Redis, at 128 streams.

python -m benchmarks.token_cost [--against FOLDER] [--step-ms 35] [--reply-tokens N]

The engine is a stand-in for vLLM, and all else is real. FOLDER is a checkout of another version,
such as release ef94408. It gets a pool of its own, and the two take turns.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import aiohttp
import httpx
import psutil
import uvloop

from tests.support.cluster import Process, RedisServer, environment, wait_for
from tests.support.ports import free_port

ROOT = Path(__file__).parents[1]
STREAMS = 128
ENDLESS = 4000  # tokens, which outlast a round
PROMPT = "word " * 800


class Pool:
    """One version's Redis, worker and gateway."""

    def __init__(self, tree: Path, engine_url: str, stack: ExitStack) -> None:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        self.url = f"http://127.0.0.1:{port}"
        redis = RedisServer(folder, "--appendonly", "yes")
        stack.callback(redis.kill)
        self.processes: dict[str, Process] = {"redis": redis}
        paths = os.pathsep.join(str(tree / part) for part in ("shared", "gateway", "workers"))
        env = environment(redis_url=redis.url, port=port, upstream=engine_url)
        for role, module in (("worker", "tokenwire_workers"), ("gateway", "tokenwire_gateway")):
            command = [sys.executable, "-P", "-m", module]
            self.processes[role] = Process(command, folder / role, env | {"PYTHONPATH": paths})
            stack.callback(self.processes[role].kill)

    def get(self, path: str) -> httpx.Response:
        return httpx.get(self.url + path, trust_env=False, verify=False)

    def is_idle(self) -> bool:
        (model,) = self.get("/v1/status").json()["models"]
        return not model["running"] and not model["queued"]

    def cpu_seconds(self) -> dict[str, float]:
        used = {role: psutil.Process(each.pid).cpu_times() for role, each in self.processes.items()}
        return {role: times.user + times.system for role, times in used.items()}


async def over_socket(session: aiohttp.ClientSession, request: dict) -> AsyncIterator[None]:
    async with session.ws_connect("/v1/ws") as socket:
        await socket.send_json({"type": "generate", **request})
        async for message in socket:
            if message.data.startswith('{"type":"token"'):
                yield
            elif (event := message.json())["type"] in ("done", "error"):
                assert event.get("finish_reason") == "max_length", event
                return


async def over_sse(session: aiohttp.ClientSession, request: dict) -> AsyncIterator[None]:
    async with session.post("/v1/chat/completions", json=request | {"stream": True}) as response:
        response.raise_for_status()
        async for data in response.content.iter_any():
            assert b'{"error"' not in data, data
            for _ in range(data.count(b'"delta":{"content":')):
                yield


DIALECTS = {"WebSocket": over_socket, "OpenAI SSE": over_sse}


async def measure(pool: Pool, dialect: str, reply_tokens: int, seconds: float) -> dict[str, float]:
    tokens = [0] * STREAMS

    async def chat(session: aiohttp.ClientSession, index: int) -> None:
        # The first replies differ in length, which keeps the clients out of step.
        length = ENDLESS if reply_tokens == ENDLESS else 1 + index * reply_tokens // STREAMS
        while True:
            messages = [{"role": "user", "content": f"{time.time()} {PROMPT}"}]
            async for _ in DIALECTS[dialect](session, {"messages": messages, "max_tokens": length}):
                tokens[index] += 1
            length = reply_tokens

    async with (
        aiohttp.ClientSession(pool.url, connector=aiohttp.TCPConnector(limit=0)) as session,
        asyncio.TaskGroup() as group,
    ):
        clients = [group.create_task(chat(session, index)) for index in range(STREAMS)]
        while min(tokens) < 20:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        before, counted = pool.cpu_seconds(), sum(tokens)
        await asyncio.sleep(seconds)
        after, counted = pool.cpu_seconds(), sum(tokens) - counted
        for client in clients:
            client.cancel()
    costs = {f"{role} µs": (after[role] - before[role]) / counted * 1e6 for role in after}
    return costs | {"tokens/s": counted / seconds}


def spread(values: list[float], digits: int) -> str:
    low, middle, high = min(values), median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report(label: str, rounds: list[dict[str, float]], digits: int) -> None:
    figures = {name: spread([each[name] for each in rounds], digits) for name in rounds[0]}
    print(label, json.dumps(figures, ensure_ascii=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout of another version")
    parser.add_argument("--step-ms", type=float, default=35, help="an H100 takes about 18")
    parser.add_argument("--reply-tokens", type=int, default=ENDLESS, help="to count requests too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    options = parser.parse_args()
    trees = [ROOT, *([options.against.resolve()] if options.against else [])]
    results = defaultdict(list)
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        command = [sys.executable, "-m", "benchmarks.stand_in_vllm", str(port)]
        engine = Process([*command, str(options.step_ms / 1000)], folder / "engine")
        stack.callback(engine.kill)
        url = f"http://127.0.0.1:{port}"
        engine.wait_until(lambda: httpx.get(f"{url}/health", trust_env=False), interval=0.2)
        pools = [Pool(tree, url, stack) for tree in trees]
        for pool in pools:
            pool.processes["worker"].wait_until(
                lambda pool=pool: pool.get("/ready").is_success, interval=0.2
            )
        for dialect in list(DIALECTS) * options.rounds:
            for index, pool in enumerate(pools):
                work = measure(pool, dialect, options.reply_tokens, options.seconds)
                results[dialect, index].append(uvloop.run(work))
                wait_for(pool.is_idle, interval=0.2)
    for dialect in DIALECTS:
        for index, tree in enumerate(trees):
            report(f"{dialect}, {tree}:", results[dialect, index], 1)
        if options.against:
            pairs = zip(results[dialect, 0], results[dialect, 1], strict=True)
            ratios = [{name: ours[name] / theirs[name] for name in ours} for ours, theirs in pairs]
            report(f"{dialect}, as a share of the other's:", ratios, 2)


if __name__ == "__main__":
    main()
