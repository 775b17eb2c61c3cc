"""The engine alone in one process, with no Redis, Celery or gateway.

python -m benchmarks.engine --streams 1 8 32. It reads the worker's TOKENWIRE_* settings.
"""

import argparse
import random
import statistics
import time
from typing import Any

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.cli.workload import random_prompt
from tokenwire.request import Request
from tokenwire.settings import WorkerSettings, load_settings
from tokenwire_workers.assembly import Model
from tokenwire_workers.engine.generation import Reply


def run(model: Model, streams: int, requests: int, prompt_tokens: int, **options: Any) -> float:
    """Tokens per second of a closed loop, prefill included."""
    rng, running, tokens = random.Random(), list[Reply](), 0
    started = time.perf_counter()
    while requests or running:
        while requests and len(running) < streams:
            requests -= 1
            request = Request(prompt=random_prompt(prompt_tokens, rng), ignore_eos=True, **options)
            claim = Claim(keys.address("", str(requests)), "", 0, request, None, [], 0)
            running.append(model.prepare(claim))
        model.decoder.step(running)
        for reply in running.copy():
            update = reply.take_update()
            tokens += update["tokens"]
            if "finish" in update:
                model.decoder.forget(reply)
                running.remove(reply)
    return tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--prompt-tokens", type=int, default=58)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--rounds", type=int, default=3)
    options = vars(parser.parse_args())
    rounds, model = options.pop("rounds"), Model(load_settings(WorkerSettings))
    for streams in options.pop("streams"):
        rates = [run(model, streams, max(4, streams), **options) for _ in range(rounds)]
        print(f"{model.decoder.name}, {streams} streams: {statistics.median(rates):.0f} tokens/s")


if __name__ == "__main__":
    main()
