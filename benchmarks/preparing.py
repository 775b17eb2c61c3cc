"""One key's stream while another's costly requests are prepared: python -m benchmarks.preparing"""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.cluster import Cluster, Gateway, Worker
from tests.support.models import save_model
from tests.support.teams import complete, metric, using

CONTEXT, SLOTS, CALLS_AT_ONCE = 8192, 64, 4
USER = {"role": "user", "content": "a"}
MARKERS = "<|end|>" * 1_100_000
TOOL_CALL = {"function": {"name": "f", "arguments": json.dumps({"a": [1.5] * 5000})}}
BODIES = {
    "4,096 messages, truncated": {"messages": [USER | {"content": "a" * 20}] * 4096, "n": 12},
    "8 MB of template variables": {"chat_template_kwargs": {"notes": MARKERS}, "n": 4},
    "8 MB of control tokens": {"messages": [{"role": "assistant", "content": MARKERS}], "n": 4},
    "2 MB of numbers in tool calls": {
        "messages": [{"role": "assistant", "tool_calls": [TOOL_CALL] * 80}],
        "n": 12,
    },
}


def measure(hogs: Gateway, others: Gateway, worker: Worker, body: dict[str, object]) -> object:
    """The keys have a gateway each, so that every delay is the worker's or Redis's."""

    def call(number: int) -> int:
        fields = {"messages": [USER], "max_tokens": 1, "truncation": "auto"} | body
        fields["stop"] = f"call {number}"  # so that the calls share no work
        route, headers = "/v1/chat/completions", using("hog-key")
        return hogs.http.post(route, json=fields, headers=headers, timeout=600).status_code

    def longest_short_request() -> float:
        longest = 0.0
        while not all(each.done() for each in calls):
            began = time.perf_counter()
            complete(others, "other-key", f"At {began}").raise_for_status()
            longest = max(longest, time.perf_counter() - began)
            time.sleep(0.1)
        return longest

    process, gap = psutil.Process(worker.pid), 0.0
    with others.wire(additional_headers=using("other-key")) as wire, ThreadPoolExecutor(8) as pool:
        wire.send("generate", id=f"at-{time.time_ns()}", prompt="a", ignore_eos=True)
        id = wire.until("token")[0]["id"]
        calls = [pool.submit(call, number) for number in range(CALLS_AT_ONCE)]
        short, last = pool.submit(longest_short_request), time.perf_counter()
        while not short.done():
            if wire.receive()["type"] == "done":
                wire.send("generate", id=(id := f"{id}-"), prompt="a", ignore_eos=True)
            gap, last = max(gap, time.perf_counter() - last), time.perf_counter()
        wire.send("stop", id=id)
    return {
        "statuses": [each.result() for each in calls],
        "longest gap, ms": round(gap * 1000),
        "longest short request, ms": round(short.result() * 1000),
        "leases lapsed so far": metric(others, 'failovers_total{cause="lease",model="tiny"}'),
        "worker, MB": process.memory_info().rss >> 20,
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"), max_position_embeddings=CONTEXT)
        with Cluster(folder, model) as cluster:
            worker = cluster.add_worker(max_batch=SLOTS)
            keys = "hog:hog-key,other:other-key"
            hogs, others = (cluster.add_gateway(api_keys=keys) for _ in range(2))
            for name, body in BODIES.items():
                print(json.dumps({name: measure(hogs, others, worker, body)}), flush=True)


if __name__ == "__main__":
    main()
