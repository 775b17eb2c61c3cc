"""What a resume with `crc` costs a gateway, and a crowd of them a running stream.

python -m benchmarks.resume
"""

import asyncio
import json
import tempfile
import time
import zlib
from itertools import pairwise
from pathlib import Path
from threading import Event, Thread
from typing import Any

import psutil
from websockets.asyncio.client import connect

from tests.support.cluster import Cluster, Gateway
from tests.support.models import save_model
from tests.support.wire import text_of
from tokenwire.bus import keys

CLIENTS = 1000
LENGTHS = (500, 5000)
BEHIND = 10  # events that each client has missed
STEP_SECONDS = 0.02


def finished_reply(gateway: Gateway, length: int) -> dict[str, Any]:
    """The `attach` of a client that has all but its end."""
    with gateway.wire() as wire:
        frames = wire.generate(prompt="Once", max_tokens=length, ignore_eos=True)[:-BEHIND]
    crc = zlib.crc32(text_of(frames).encode())
    return {"type": "attach", "id": frames[0]["id"], "after": frames[-1]["seq"], "crc": crc}


async def resume(gateway: Gateway, attach: dict[str, Any]) -> dict[str, float]:
    url, process = f"ws://127.0.0.1:{gateway.port}/v1/ws", psutil.Process(gateway.pid)
    sockets = [await connect(url, proxy=None) for _ in range(CLIENTS)]

    async def one(socket: Any) -> None:
        await socket.send(json.dumps(attach))
        frames = [json.loads(await socket.recv()) for _ in range(BEHIND + 1)]
        assert frames[-1]["finish_reason"] == "max_length", frames

    began, used = time.perf_counter(), sum(process.cpu_times()[:2])
    await asyncio.gather(*map(one, sockets))
    ended, used = time.perf_counter(), sum(process.cpu_times()[:2]) - used
    await asyncio.gather(*(socket.close() for socket in sockets))
    return {"began": began, "ended": ended, "gateway ms each": used / CLIENTS * 1000}


def follow(gateway: Gateway, arrivals: list[float], enough: Event) -> None:
    with gateway.wire() as wire:
        wire.send("generate", prompt="Once", ignore_eos=True)
        while not enough.is_set():
            wire.until("token")
            arrivals.append(time.perf_counter())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"), max_position_embeddings=8192)
        with Cluster(folder, model) as cluster:
            gateway, quick = cluster.add_gateway(), cluster.add_worker()
            attaches = {length: finished_reply(gateway, length) for length in LENGTHS}
            quick.kill()
            cluster.add_worker(step_seconds=STEP_SECONDS)
            arrivals: list[float] = []
            enough = Event()
            follower = Thread(target=follow, args=(gateway, arrivals, enough), daemon=True)
            follower.start()
            gateway.wait_until(lambda: arrivals)
            for length, attach in attaches.items():
                run = asyncio.run(resume(gateway, attach))
                began, ended = run.pop("began"), run.pop("ended")
                gateway.wait_until(lambda ended=ended: arrivals[-1] > ended)
                gaps = [b - a for a, b in pairwise(arrivals) if b > began and a < ended]
                run |= {"all back in s": ended - began, "longest gap ms": max(gaps) * 1000}
                print(length, "tokens", json.dumps({k: round(v, 2) for k, v in run.items()}))
            print("pauses:", int(cluster.redis.client.hget(keys.METRICS, "pauses  tiny") or 0))
            enough.set()
            follower.join()


if __name__ == "__main__":
    main()
