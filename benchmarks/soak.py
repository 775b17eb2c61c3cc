"""Memory of gateway and worker over 10,000 requests: python -m benchmarks.soak"""

import json
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from tests.support.cluster import Cluster, wait_for
from tests.support.models import save_model
from tokenwire.bus import keys
from tokenwire.cli.load import Server, run_load
from tokenwire.cli.workload import Workload

ROUNDS, HALF_A_ROUND, AT_ONCE = 10, 500, 20


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder, save_model(Path(folder, "model"))) as cluster,
    ):
        gateway = cluster.add_gateway(retention=1)
        processes = {"gateway": gateway, "worker": cluster.add_worker(max_batch=32, cache_mb=4)}
        megabytes: dict[str, list[float]] = {name: [] for name in processes}
        workload = Workload(10, {"max_tokens": 8}, chat=True)
        for _ in range(ROUNDS):
            run = run_load(Server(gateway.url, "tiny"), workload, HALF_A_ROUND, AT_ONCE)
            assert not run["errors"], run["first_error"]
            for _ in range(HALF_A_ROUND // AT_ONCE):
                with gateway.wire() as wire:
                    for _ in range(AT_ONCE):
                        wire.send("generate", prompt="Hello", max_tokens=8)
                    wire.until("done", AT_ONCE)
            for name, process in processes.items():
                resident = psutil.Process(process.pid).memory_info().rss
                megabytes[name].append(round(resident / 1e6, 1))
        cluster.wait_until_idle()
        redis = cluster.redis.client
        wait_for(lambda: not redis.keys(keys.RECORD + "*") and not redis.keys(keys.LOG + "*"))
        kinds = Counter(key.split(":")[1] for key in redis.scan_iter())
        print(json.dumps({"MB after each 1,000": megabytes, "keys left": kinds}))


if __name__ == "__main__":
    main()
