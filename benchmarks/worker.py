"""Prefix reuse, stalls, pipeline overhead and memory, on the default model.

python -m benchmarks.worker
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download

from benchmarks import engine
from tests.support.cluster import TOKENWIRE, Process, environment
from tokenwire import Client
from tokenwire.cli.load import Server, run_load, time_request
from tokenwire.cli.workload import Workload, random_prompt
from tokenwire.listening import free_port
from tokenwire.settings import DEFAULT_MODEL, WorkerSettings
from tokenwire_workers.assembly import ServedModel

ROUNDS = 5
CACHE_MB = 45  # exactly 32 pages of this model, or 64 with int8
GREEDY = {"temperature": 0, "ignore_eos": True}
IMPORTS = """
import celery.apps.worker, psutil, tokenwire_workers.service.worker
import tokenwire_workers.backends.choice, tokenwire_workers.causal.decoder
import tokenwire_workers.diffusion.families, tokenwire_workers.loading.checkpoint
import transformers.models.llama.modeling_llama
print(psutil.Process().memory_info().rss)
import numba.core.registry
numba.core.registry.cpu_target.target_context.refresh()  # what Numba puts off until its first use
print(psutil.Process().memory_info().rss)
"""


def first_token(server: Server, messages: list[dict[str, str]]) -> float:
    body = {"messages": messages, "max_tokens": 1, "stream": True, **GREEDY}
    timing = time_request(server, "/v1/chat/completions", body)
    assert not timing.error, timing.error
    return time.perf_counter() - timing.started  # the one token may have no text


def second_turn(server: Server) -> dict[str, float]:
    rng = random.Random()
    history = [{"role": "user", "content": random_prompt(970, rng)}]
    first = first_token(server, history)
    history += [{"role": "assistant", "content": random_prompt(20, rng)}]
    second = first_token(server, [*history, {"role": "user", "content": random_prompt(20, rng)}])
    return {"first turn ms": first * 1000, "second turn ms": second * 1000, "ratio": first / second}


def stall(server: Server) -> dict[str, float]:
    def long_prompt() -> float:
        return first_token(
            server, [{"role": "user", "content": random_prompt(1970, random.Random())}]
        )

    def arrivals() -> list[float]:
        """Over the WebSocket, which also delivers the tokens that have no text."""
        with Client(server.url).generate(prompt="Once", max_tokens=100, **GREEDY) as stream:
            return [time.perf_counter() for _ in stream]

    alone = long_prompt()
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(arrivals)
        time.sleep(0.2)
        beside = long_prompt()
    longest = max(b - a for a, b in pairwise(stream.result()))
    figures = {"prefill alone ms": alone, "prefill beside ms": beside, "longest gap ms": longest}
    return {name: value * 1000 for name, value in figures.items()} | {"share": longest / alone}


def overhead(server: Server, model: ServedModel, streams: int) -> dict[str, float]:
    requests = max(3, streams)
    alone = engine.run(model, streams, requests, 58, max_tokens=64, temperature=0)
    run = run_load(server, Workload(58, GREEDY | {"max_tokens": 64}), requests, streams)
    whole = run["tokens_per_second"]
    return {"engine": alone, "pipeline": whole, "share": whole / alone}


def memory(up: Process, server: Server) -> dict[str, float]:
    """With the KV cache full, so that its size is known."""
    run_load(server, Workload(500, GREEDY | {"max_tokens": 8}), requests=8, streams=4)
    children = psutil.Process(up.pid).children()
    (worker,) = (child for child in children if "tokenwire_workers" in child.cmdline())
    imports, with_numba = map(int, subprocess.check_output([sys.executable, "-c", IMPORTS]).split())
    checkpoint = Path(hf_hub_download(DEFAULT_MODEL, "model.safetensors")).stat().st_size
    resident, cache = worker.memory_info().rss, CACHE_MB * 2**20
    figures = {"resident": resident, "cache": cache, "imports": imports, "checkpoint": checkpoint}
    return {f"{name} MB": value / 1e6 for name, value in figures.items()} | {
        "ratio": (resident - cache - imports) / checkpoint,
        "Numba's deferred imports MB": (with_numba - imports) / 1e6,
        "ratio without them": (resident - cache - with_numba) / checkpoint,
    }


class System:
    """A `tokenwire up` of its own, on a free port."""

    def __init__(self, folder: str, **settings: object) -> None:
        port = free_port()
        self.server = Server(f"http://127.0.0.1:{port}", DEFAULT_MODEL)
        self.up = Process(
            [*TOKENWIRE, "up", "--temporary"],
            Path(folder, str(port)),
            environment(port=port, **settings),
        )
        self.up.wait_until(lambda: "is ready" in self.up.output, interval=0.5)

    def close(self) -> None:
        self.up.signal(15)
        self.up.wait()


def report(name: str, rounds: list[dict[str, float]]) -> None:
    medians = {key: round(statistics.median(each[key] for each in rounds), 3) for key in rounds[0]}
    print(name, json.dumps(medians), flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for quantize in ("off", "int8"):
            with closing(System(folder, cache_mb=CACHE_MB, quantize=quantize)) as system:
                report(f"memory, quantize {quantize}", [memory(system.up, system.server)])
        # A greedy reply to random words repeats itself, so speculation would flatter it.
        with closing(System(folder, speculation="off")) as system:
            report("second turn", [second_turn(system.server) for _ in range(ROUNDS)])
            stalls = [stall(system.server) for _ in range(ROUNDS)]
            report("worst stall", [max(stalls, key=lambda each: each["share"])])
            model = ServedModel(WorkerSettings(speculation="off"))
            for streams in (1, 8, 32):
                rounds = [overhead(system.server, model, streams) for _ in range(ROUNDS)]
                report(f"{streams} streams", rounds)


if __name__ == "__main__":
    main()
