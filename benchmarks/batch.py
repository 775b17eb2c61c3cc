"""`tokenwire batch`, killed and run again, beside a live chat: python -m benchmarks.batch

One worker with 8 slots runs a tiny model. The memory is that of a run with small requests, and of
runs with ever more large ones.
"""

import argparse
import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.cluster import TOKENWIRE, Cluster, Process, environment
from tests.support.models import save_model


def start(gateway, name: str, lines: int, **body: object) -> tuple[Process, Path]:
    source, target = (gateway.log.with_name(f"{name}.{end}") for end in ("in", "out"))
    request = {"url": "/v1/completions", "body": {"prompt": "Hi", "ignore_eos": True, **body}}
    with source.open("w") as file:
        file.writelines(json.dumps({"custom_id": str(n), **request}) + "\n" for n in range(lines))
    target.touch()
    command = [*TOKENWIRE, "batch", source, target, "--url", gateway.url]
    return Process(command, source.with_suffix(".log"), environment(api_key="key")), target


def kill_and_finish(gateway, lines: int) -> None:
    batch, target = start(gateway, "killed", lines, max_tokens=2)
    batch.wait_until(lambda: target.read_bytes().count(b"\n") >= lines // 2, 600, 0.1)
    batch.kill()
    target.write_bytes(target.read_bytes()[:-40])  # as a kill in the middle of a write leaves it
    batch.start()
    batch.wait(600)
    ids = [json.loads(line)["custom_id"] for line in target.read_text().splitlines()]
    print(f"{lines} lines, killed halfway: {len(ids)} results, {len(set(ids))} distinct")


def live_chats(cluster: Cluster, gateway, worker) -> None:
    batch, _ = start(gateway, "long", 100, prompt=cluster.script("a", endless=True).prompt,
                     max_tokens=2000)  # fmt: skip
    waits = []
    for _ in range(5):
        batch.wait_until(lambda: cluster.info(worker).busy == 8)
        time.sleep(1)
        began = time.monotonic()
        with gateway.client(api_key="key").generate("Hi", max_tokens=1, ignore_eos=True) as stream:
            next(stream)
            waits.append(f"{time.monotonic() - began:.2f}")
    batch.kill()
    cluster.clear()
    print("seconds to a live chat's first token, with every slot taken:", *waits)


def memory(gateway, lines: int, size: int) -> None:
    batch, _ = start(gateway, f"{lines}-{size}", lines, max_tokens=1, padding="x" * size)
    peak = 0
    while batch.exit_code is None:
        with suppress(psutil.Error):
            peak = max(peak, psutil.Process(batch.pid).memory_info().rss)
        time.sleep(0.02)
    print(f"{lines} requests of {size} bytes: {peak / 1e6:.0f} MB, exit status {batch.exit_code}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=2000)
    lines = parser.parse_args().lines
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder, save_model(Path(folder) / "model")) as cluster,
    ):
        gateway, worker = cluster.add_gateway(api_keys="shop:key"), cluster.add_worker()
        kill_and_finish(gateway, lines)
        live_chats(cluster, gateway, worker)
        for count, size in ((200, 100), (20, 10**6), (200, 10**6)):
            memory(gateway, count, size)


if __name__ == "__main__":
    main()
