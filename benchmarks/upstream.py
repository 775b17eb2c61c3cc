"""What an upstream engine loses behind Tokenwire: speed, tokens after a stop, time in repairs.

python -m benchmarks.upstream llama-server, or with VLLM_PYTHON set, python -m benchmarks.upstream
vllm. It starts the server, a worker, Redis and a gateway on loopback.
"""

import argparse
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tests.support.cluster import Cluster, wait_for
from tests.support.engines import KEY, LlamaServer, UpstreamWorker, Vllm
from tests.support.gguf_file import save_gguf
from tests.support.wire import ids_of
from tests.workers.upstream.test_real_servers import KINDS
from tokenwire.cli.load import Server, run_load
from tokenwire.cli.workload import Workload
from tokenwire.settings import DEFAULT_MODEL

STREAMS = 8


def spread(values: list[float], digits: int = 0) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def measure_speed(pool: Any, engine: Any, rounds: int) -> None:
    servers = {
        "direct": Server(engine.url, DEFAULT_MODEL, {"Authorization": f"Bearer {KEY}"}),
        "through Tokenwire": Server(pool.gateway.url, "smol"),
    }
    workload = Workload(58, {"max_tokens": 64, "temperature": 0, "ignore_eos": True})
    rates: dict[str, list[float]] = {name: [] for name in servers}
    run_load(servers["through Tokenwire"], Workload(2, {"max_tokens": 2}), STREAMS, STREAMS)  # warm
    for _ in range(rounds):
        for name, server in servers.items():
            run = run_load(server, workload, STREAMS, STREAMS)
            if run["errors"]:
                raise SystemExit(f"{name}: {run['first_error']}")
            rates[name].append(run["tokens_per_second"])
    direct, through = rates.values()
    print(f"tokens/s at {STREAMS} streams: direct {spread(direct)}, through {spread(through)}")
    print("kept:", spread([ours / theirs for ours, theirs in zip(through, direct, strict=True)], 2))


def measure_running_on(pool: Any, engine: Any, command: str, rounds: int) -> None:
    seconds, extra = [], []
    for index in range(rounds):
        id = f"{command}{index}"
        engine.tokens_of_last_call()
        with pool.gateway.wire() as wire:
            wire.send("generate", id=id, prompt="Once upon a time", max_tokens=900, ignore_eos=True)
            wire.until("token", 5)
            wire.send(command, id=id)
            asked = time.perf_counter()
            wait_for(engine.is_idle, interval=0.05)
            seconds.append(time.perf_counter() - asked)
        logged = pool.gateway.generation(id)["usage"]["completion_tokens"]
        extra.append(engine.tokens_of_last_call() - logged)
    print(f"{command}: idle after {spread(seconds, 2)} s, {spread(extra)} tokens past the log")


def measure_repairs(pool: Any, engine: Any, kind: str, rounds: int) -> None:
    calls, counts, milliseconds = [], [], []
    with pool.gateway.wire() as wire:
        for seed in range(rounds):
            before, started = engine.calls, time.perf_counter()
            counts.append(len(ids_of(wire.generate(seed=seed, temperature=0.7, **KINDS[kind]))))
            milliseconds.append(1000 * (time.perf_counter() - started) / counts[-1])
            calls.append(engine.calls - before)
    print(
        f"{kind}: {spread(counts)} tokens, {spread(calls)} calls, {spread(milliseconds)} ms/token"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", choices=["llama-server", "vllm"])
    parser.add_argument("--gguf", help="of the default model; else one in float32 is written")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with TemporaryDirectory() as name, Cluster(folder := Path(name), DEFAULT_MODEL) as pool:
        if options.server == "vllm":
            engine = Vllm(folder, options.threads)
        else:
            gguf_file = options.gguf or save_gguf(DEFAULT_MODEL, folder / "model.gguf")
            engine = LlamaServer(folder, gguf_file, options.threads)
        pool.processes.append(engine)
        pool.gateway = pool.add_gateway()
        UpstreamWorker(pool, engine.wait_until_up().url).revive()
        measure_speed(pool, engine, options.rounds)
        for command in ("stop", "detach"):
            measure_running_on(pool, engine, command, options.rounds)
        for kind in KINDS:
            measure_repairs(pool, engine, kind, options.rounds)


if __name__ == "__main__":
    main()
