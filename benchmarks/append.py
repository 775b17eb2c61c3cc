"""What the append costs Redis, and what a distant Redis costs a stream.

python -m benchmarks.append [--against FOLDER] [cpu] [distance]

FOLDER is a checkout of another version, such as release 1225521, to measure in the same run. Each
version runs as its own real worker and gateway.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from threading import Thread

from websockets.exceptions import ConnectionClosed

# In a measuring process, these come from the version that is measured.
from tests.support.cluster import Cluster, wait_for
from tests.support.models import save_model
from tests.support.wire import Wire
from tokenwire.bus import keys
from tokenwire.settings import DEFAULT_MODEL

ROOT = Path(__file__).parents[1]
STREAMS = 128
WINDOWS, WINDOW_SECONDS = 3, 2
COMMANDS = 10  # the dearest are listed; a script's time includes that of the commands in it
ROUND_TRIP = 0.010
ROUNDS, TOKENS = 3, 48
ENDLESS = {"prompt": "Once", "ignore_eos": True, "temperature": 0}


def drain(wire: Wire) -> None:
    with suppress(ConnectionClosed):
        while True:
            wire.socket.recv()


def cpu(folder: str) -> dict[str, float]:
    """All of Redis's CPU, with watches, heartbeats and the sweep, while every stream runs."""
    model = save_model(Path(folder, "model"), max_position_embeddings=8192)
    with Cluster(folder, model, "--appendonly", "yes") as cluster:
        client = cluster.redis.client

        def reading() -> tuple[float, float, int, int]:
            info = client.info()
            tokens = int(client.hget(keys.METRICS, "tokens completion tiny") or 0)
            used = info["used_cpu_sys"] + info["used_cpu_user"]
            return time.monotonic(), used, info["used_memory"], tokens

        cluster.add_worker(max_batch=STREAMS, cache_mb=1024)
        with cluster.add_gateway(max_open_per_owner=STREAMS).wire() as wire:
            for _ in range(STREAMS):
                wire.send("generate", **ENDLESS)
            wire.until("started", STREAMS)
            Thread(target=drain, args=[wire], daemon=True).start()
            wait_for(lambda: reading()[-1] > 20 * STREAMS, interval=0.1)
            windows = []
            client.config_resetstat()
            for _ in range(WINDOWS):
                before = reading()
                time.sleep(WINDOW_SECONDS)
                windows.append([b - a for a, b in zip(before, reading(), strict=True)])
            commands = client.info("commandstats")
            assert sum(worker.busy for worker in cluster.bus.workers()) == STREAMS
    seconds, used, memory, tokens = map(sum, zip(*windows, strict=True))
    for name, stats in sorted(commands.items(), key=lambda each: -each[1]["usec"])[:COMMANDS]:
        calls, spent = stats["calls"] / tokens, stats["usec"] / tokens
        name = name.removeprefix("cmdstat_")
        print(f"  {name:8} {calls:6.3f} calls and {spent:5.2f} µs per token", file=sys.stderr)
    return {
        "µs per token": used / tokens * 1e6,
        "bytes per token": memory / tokens,
        "tokens/s": tokens / seconds,
    }


def distance(folder: str) -> dict[str, float]:
    """One stream of the default model. The same proxy is in the way both times."""
    proxy_class = runpy.run_path(str(ROOT / "tests/support/proxy.py"))["Proxy"]
    rates: dict[float, list[float]] = {0: [], ROUND_TRIP: []}
    with Cluster(folder, DEFAULT_MODEL) as cluster:
        proxy = proxy_class(cluster.redis.port)
        cluster.processes.append(proxy)
        url = cluster.redis.url.replace(f":{cluster.redis.port}/", f":{proxy.port}/")
        cluster.add_worker(redis_url=url)
        with cluster.add_gateway().wire() as wire:
            for round_trip in list(rates) * ROUNDS:
                proxy.delay = round_trip / 2
                wire.send("generate", max_tokens=TOKENS + 1, **ENDLESS)
                wire.until("token")
                began = time.perf_counter()
                wire.until("done")
                rates[round_trip].append(TOKENS / (time.perf_counter() - began))
    near, far = map(statistics.median, rates.values())
    return {"tokens/s near": near, "tokens/s far": far, "share kept": far / near}


MEASURES = {"cpu": cpu, "distance": distance}


def measure_in(tree: Path, name: str) -> dict[str, float]:
    paths = [str(tree / part) for part in ("shared", "gateway", "workers", "")]
    # Speculation would flatter these replies, which repeat themselves.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "TOKENWIRE_SPECULATION": "off",
    }
    command = [sys.executable, "-P", __file__, "--here", name]
    output = subprocess.check_output(command, env=environment, cwd=tree, text=True)
    figures: dict[str, float] = json.loads(output.splitlines()[-1])
    print(name, tree, json.dumps({k: round(v, 3) for k, v in figures.items()}, ensure_ascii=False))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=list(MEASURES), help="cpu, distance")
    parser.add_argument("--against", type=Path, help="a checkout of another version")
    parser.add_argument("--here", choices=MEASURES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(MEASURES[arguments.here](folder)))
        return
    for name in arguments.measures:
        ours = measure_in(ROOT, name)
        if arguments.against:
            theirs = measure_in(arguments.against.resolve(), name)
            if name == "cpu":
                print(f"cpu: 1/{theirs['µs per token'] / ours['µs per token']:.2f} of the other's")


if __name__ == "__main__":
    main()
