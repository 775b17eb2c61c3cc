"""How long one large call holds the gateway's loop: python -m benchmarks.stalls"""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.support.cluster import Cluster, Gateway
from tests.support.models import save_model

ECHO = {"prompt": "x" * 7999, "echo": True, "logprobs": 20, "max_tokens": 0}
MESSAGE = {"role": "user", "content": "x" * 1900}
CALLS = {
    "a million token ids, n 4": ("completions", {"prompt": [123456] * 10**6, "n": 4}),
    "8 MB of text, n 4": ("completions", {"prompt": "some words " * 720_000, "n": 4}),
    "4,096 messages, n 4": ("chat/completions", {"messages": [MESSAGE] * 4096, "n": 4}),
    "8,000 tokens echoed with 20 logprobs": ("completions", ECHO),
    "the same, streamed": ("completions", ECHO | {"stream": True}),
}


def measure(gateway: Gateway, route: str, body: dict[str, object]) -> dict[str, int]:
    """The longest wait of a client that asks for /health again and again, meanwhile."""
    process, content = psutil.Process(gateway.pid), json.dumps(body, separators=(",", ":"))

    def clocks() -> tuple[float, float]:
        return time.perf_counter(), sum(process.cpu_times()[:2])

    wall = cpu = 0.0
    with ThreadPoolExecutor() as threads, httpx.Client(timeout=300, trust_env=False) as other:
        call = threads.submit(other.post, f"{gateway.url}/v1/{route}", content=content)
        while not call.done():
            before = clocks()
            gateway.http.get("/health")
            after = clocks()
            wall, cpu = max(wall, after[0] - before[0]), max(cpu, after[1] - before[1])
            time.sleep(0.002)
    return {
        "status": call.result().status_code,
        "longest wait, ms": round(wall * 1000),
        "gateway's CPU in it, ms": round(cpu * 1000),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"), max_position_embeddings=8192)
        with Cluster(folder, model) as cluster:
            cluster.add_worker()
            gateway = cluster.add_gateway()
            for name, call in CALLS.items():
                print(json.dumps({"call": name} | measure(gateway, *call)), flush=True)


if __name__ == "__main__":
    main()
