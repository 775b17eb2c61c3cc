"""The engine alone in one process, with no Redis, Celery or gateway.

python -m benchmarks.engine --streams 1 8 32. It reads the worker's TOKENWIRE_* settings.
Set TOKENWIRE_SPECULATION=off, since a greedy reply to random words repeats itself.
"""

import argparse
import random
import statistics
import time
from typing import Any

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim, Update
from tokenwire.cli.workload import random_prompt
from tokenwire.request import Request
from tokenwire.settings import WorkerSettings, load_settings
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.engine.offline import offline_engine


def run(
    model: ServedModel, streams: int, requests: int, prompt_tokens: int, **options: Any
) -> float:
    """Tokens per second of a closed loop, prefill included."""
    rng, tokens = random.Random(), 0

    def submit_next() -> None:
        nonlocal requests
        if requests:
            requests -= 1
            request = Request(prompt=random_prompt(prompt_tokens, rng), ignore_eos=True, **options)
            claim = Claim(keys.address("", str(requests)), "", 0, request, None, [], 0)
            engine.submit(model.prepare(claim))

    def receive(update: Update) -> None:
        nonlocal tokens
        tokens += update["tokens"]
        if "finish" in update:
            submit_next()

    engine = offline_engine(model.decoder, receive)
    started = time.perf_counter()
    for _ in range(streams):
        submit_next()
    engine.run_until_idle()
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
    rounds, model = options.pop("rounds"), ServedModel(load_settings(WorkerSettings))
    for streams in options.pop("streams"):
        rates = [run(model, streams, max(4, streams), **options) for _ in range(rounds)]
        print(f"{model.decoder.name}, {streams} streams: {statistics.median(rates):.0f} tokens/s")


if __name__ == "__main__":
    main()
