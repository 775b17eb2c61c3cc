"""What one key's requests cost another key's stream: python -m benchmarks.neighbours [NAME...]

The model is tiny and has SmolLM2's tokenizer, so the time goes to all but the forward pass.
"""

import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tests.support.cluster import Cluster, Gateway
from tests.support.models import save_model
from tokenwire.bus import keys
from tokenwire.settings import DEFAULT_MODEL

CONTEXT = 131_072
SECONDS = 3
ENDLESS = {"prompt": "Hi", "max_tokens": 20_000, "ignore_eos": True, "seed": 1}
SCHEMA = {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 10_000}}
REGEX = {"regex": "[a-z ]*[aeiou][a-z ]{40}~", "logit_bias": {"110": -100}}  # never the "~"
STOPS = [f"{number:04}" * 256 for number in range(256)]
BATCHES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # the 16, and the other
    "unconstrained": ({}, {}),
    "regex": (REGEX, {}),
    "schemas": (SCHEMA, {}),
    "a schema beside unconstrained": ({}, SCHEMA),
    "a schema beside regex": (REGEX, SCHEMA),
    "forced tokens": ({"regex": "(hello world ){30000}"}, {}),
    "stop strings": ({"stop": STOPS}, {}),
    "biases": ({"logit_bias": dict.fromkeys(map(str, range(4096)), -1)}, {}),
    "top_logprobs": ({"top_logprobs": 20}, {}),
}
ECHO = {"echo": True, "logprobs": 20, "max_tokens": 0}
CALLS: dict[str, dict[str, Any]] = {
    "forced regex": {"prompt": "hi", "regex": "(hello world ){30000}", "max_tokens": 200},
    "n 100": {"prompt": " word" * 20_000, "n": 100, "max_tokens": 1},
    "echo 30,000": ECHO | {"prompt": " word" * 30_000},
    "echo 80,000": ECHO | {"prompt": " word" * 80_000},
}


def key(name: str) -> dict[str, str]:
    return {"authorization": f"Bearer {name}-0123456789abcdef"}


@contextmanager
def other_stream(gateway: Gateway, **options: Any) -> Iterator[list[float]]:
    """When each of its tokens arrived, with the times of entry and exit at the ends."""
    times: list[float] = []
    leaving = threading.Event()

    def read() -> None:
        while not leaving.is_set():
            frame = wire.receive()
            if frame["type"] == "token":
                times.append(time.perf_counter())
            elif frame["type"] == "done":
                assert "error" not in frame, frame
                wire.send("generate", **ENDLESS | options)

    with gateway.wire(additional_headers=key("other")) as wire:
        wire.send("generate", **ENDLESS | options)
        wire.until("token")
        reader = threading.Thread(target=read)
        times.append(time.perf_counter())
        reader.start()
        yield times
        leaving.set()
        reader.join()
        times.append(time.perf_counter())


def figures(times: list[float]) -> dict[str, float]:
    return {
        "other's tokens/s": round((len(times) - 2) / (times[-1] - times[0])),
        "longest stall, s": round(max(b - a for a, b in pairwise(times)), 3),
    }


def beside_a_batch(gateway: Gateway, hogs: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    with gateway.wire(additional_headers=key("hog")) as wire:
        for seed in range(16):
            wire.send("generate", **ENDLESS | hogs | {"seed": seed})
        wire.until("started", 16)
        with other_stream(gateway, **other) as times:
            kinds, end = [], time.perf_counter() + SECONDS
            while time.perf_counter() < end:
                kinds.append(wire.receive()["type"])
    own = {"their tokens/s": round(kinds.count("token") / SECONDS), "ended": kinds.count("done")}
    return figures(times) | own


def beside_a_call(gateway: Gateway, body: dict[str, Any]) -> dict[str, Any]:
    with other_stream(gateway) as times:
        answer = gateway.http.post("/v1/completions", json=body, headers=key("hog"), timeout=600)
    return figures(times) | {"status": answer.status_code, "s": round(times[-1] - times[0], 1)}


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        # A window keeps a long prompt's attention from being all that is measured.
        sizes = {"max_position_embeddings": CONTEXT, "sliding_window": 256}
        model = save_model(Path(folder, "m"), "mistral", tokenizer=tokenizer, **sizes)
        with Cluster(folder, model) as cluster:
            secrets = [f"{name}:{key(name)['authorization'][7:]}" for name in ("hog", "other")]
            gateway = cluster.add_gateway(api_keys=",".join(secrets))
            cluster.add_worker(max_batch=32)
            for name in sys.argv[1:] or [*BATCHES, *CALLS]:
                if name in BATCHES:
                    result = beside_a_batch(gateway, *BATCHES[name])
                else:
                    result = beside_a_call(gateway, CALLS[name])
                counts = cluster.redis.client.hgetall(keys.METRICS)
                lost = sum(int(count) for name, count in counts.items() if "lease" in name)
                print(json.dumps({"beside": name} | result | {"leases lost": lost}), flush=True)
                cluster.clear()


if __name__ == "__main__":
    main()
