"""The long chaos run: python -m benchmarks.chaos [--seed N] [--faults N]"""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.chaos.faults import FAULTS
from tests.support.chaos.hogs import HOGS
from tests.support.chaos.run import Chaos
from tests.support.models import save_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "seed": 1,
        "faults": 100,
        "streams": 0,
        "moved": 0,
        "clients": 20,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    kinds = FAULTS + HOGS
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds, metavar="FAULT")
    parser.add_argument(
        "--hogs",
        dest="only",
        action="store_const",
        const=HOGS,
        help="only hogs: no error is excused",
    )
    parser.add_argument("--logs", type=Path, help="a new folder, to keep the processes' logs in")
    options, started = parser.parse_args(), time.monotonic()
    chaos = Chaos(options.seed, options.clients, options.only)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.logs or Path(temporary, "run")).resolve()
        folder.mkdir()
        model = save_model(folder / "model")
        verdict = chaos.run(folder, model, options.faults, options.streams, options.moved)
    report = {
        "seconds": round(time.monotonic() - started),
        "faults": chaos.faults,
        "seconds in each": {fault: round(seconds) for fault, seconds in chaos.seconds.items()},
        "streams": Counter(stream.kind for stream in chaos.streams),
        "tokens in whole replies": verdict.tokens,
        "moved in mid-reply": chaos.moved,
        "begun in the small context": verdict.cut_short,
        "stored in each cell": verdict.in_each_cell,
        "in both cells": verdict.doubled,
        "explicit errors": verdict.errors,
        "answers to hogs": chaos.hogs.answers,
        "usage": verdict.usage,
        "problems": Counter(problem.partition(": ")[2] for problem in verdict.problems),
    }
    print(json.dumps(report), *verdict.problems[:20], sep="\n")
    raise SystemExit(bool(verdict.problems))


if __name__ == "__main__":
    main()
