"""The gap in a stream when its worker goes, on the default model: python -m benchmarks.failover"""

import json
import signal
import tempfile
import time
from itertools import pairwise

from tests.support.cluster import Cluster, wait_for
from tokenwire.settings import DEFAULT_MODEL

ROUNDS = 5


def main() -> None:
    gaps: dict[str, list[float]] = {"SIGKILL": [], "SIGTERM": []}
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, DEFAULT_MODEL) as cluster:
        gateway = cluster.add_gateway()
        workers = {each.name: each for each in (cluster.add_worker(), cluster.add_worker())}
        for name in list(gaps) * ROUNDS:
            stream = gateway.client().generate("Once upon a time", max_tokens=40, ignore_eos=True)
            arrivals = []
            for count, _ in enumerate(stream):
                arrivals.append(time.perf_counter())
                if count == 15:
                    leaving = workers[gateway.generation(stream.id)["worker"]]
                    leaving.signal(signal.Signals[name])
            assert gateway.generation(stream.id)["worker"] != leaving.name
            gaps[name].append(round(max(b - a for a, b in pairwise(arrivals)), 2))
            leaving.wait()
            leaving.start()
            wait_for(lambda: sum(worker.serving for worker in cluster.bus.workers()) == 2)
    print(json.dumps({name: sorted(seconds) for name, seconds in gaps.items()}))


if __name__ == "__main__":
    main()
