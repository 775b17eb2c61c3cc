"""The long chaos run: python -m benchmarks.chaos [--seed N]"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from tests.support.chaos import REDIS_OPTIONS, Chaos
from tests.support.cluster import Cluster
from tests.support.models import save_model
from tests.support.wire import ids_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"seed": 1, "faults": 100, "streams": 1000, "moved": 200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, started = parser.parse_args(), time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder, save_model(Path(folder, "model")), *REDIS_OPTIONS) as cluster,
    ):
        chaos = Chaos(cluster, options.seed, clients=24)
        chaos.run(options.faults, options.streams, options.moved)
        cluster.wait_until_idle()
    report = {
        "seconds": round(time.monotonic() - started),
        "streams": len(chaos.streams),
        "tokens": sum(len(ids_of(stream.frames)) for stream in chaos.streams),
        "moved in mid-reply": chaos.moved,
        "faults": chaos.faults,
        "problems": len(chaos.problems),
    }
    print(json.dumps(report), *chaos.problems[:10], sep="\n")
    raise SystemExit(bool(chaos.problems))


if __name__ == "__main__":
    main()
