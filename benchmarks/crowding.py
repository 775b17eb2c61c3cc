"""What one key's crowd of heavy calls costs another key: python -m benchmarks.crowding [WORD]"""

import json
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil

from tests.support.cluster import Cluster, Gateway
from tokenwire.bus import keys

HEAD = "{} HTTP/1.1\r\nhost: localhost\r\nx-api-key: hog\r\ncontent-length: {}\r\n\r\n"
MESSAGE = {"role": "user", "content": "x" * 1900}
PING, EMPTY_OBJECT = b"\x89\x80\0\0\0\0", b"\x81\x82\0\0\0\0{}"
LOG_LENGTH = 20_000


def call(line: str, body: object = None) -> bytes:
    content = json.dumps(body, separators=(",", ":")) if body else ""
    return (HEAD.format(line, len(content)) + content).encode()


def over_http(request: bytes, gateway: Gateway) -> None:
    with socket.create_connection(("127.0.0.1", gateway.port)) as client, suppress(OSError):
        client.sendall(request)
        client.recv(1)


def on_a_socket(frames: bytes, gateway: Gateway) -> None:
    with gateway.wire(additional_headers={"x-api-key": "hog"}, ping_interval=None) as wire:
        wire.socket.socket.sendall(frames)
        wire.send("stop", id="nobody", ref="last")
        while '"last"' not in wire.socket.recv():
            pass


def attaches(gateway: Gateway) -> None:
    with gateway.wire(additional_headers={"x-api-key": "hog"}) as wire:
        wire.send("attach", id="long", after=LOG_LENGTH - 1000)
        while f'"seq":{LOG_LENGTH},' not in wire.socket.recv():
            pass


def post(route: str, body: object) -> Callable[[Gateway], None]:
    return partial(over_http, call(f"POST /v1/{route}", body))


CROWDS: dict[str, tuple[int, Callable[[Gateway], None]]] = {
    "a million token ids": (8, post("completions", {"prompt": [123456] * 10**6, "n": 128})),
    "4,096 messages": (12, post("chat/completions", {"messages": [MESSAGE] * 4096, "n": 128})),
    "45,000 unknown fields": (12, post("generations", dict.fromkeys(map(str, range(45_000)), 1))),
    "60 KB of values": (100, post("completions", {"stop": [[]] * 20_000})),
    "reads of a long log": (24, partial(over_http, call("GET /v1/generations/long"))),
    "attaches": (50, attaches),
    "small frames": (1, partial(on_a_socket, EMPTY_OBJECT * 10_000)),
    "pings": (1, partial(on_a_socket, PING * 50_000)),
    "pipelined probes": (1, partial(over_http, call("GET /health") * 10_000)),
    "a header of 64 MB": (1, partial(over_http, b"GET / HTTP/1.1\r\nx: " + b"a" * 2**26)),
}


def write_long_log(cluster: Cluster, gateway: Gateway) -> None:
    body = {"id": "long", "prompt": "Hi", "background": True}
    gateway.http.post("/v1/generations", json=body, headers={"x-api-key": "hog"}).raise_for_status()
    address = keys.address("hog", "long")
    with cluster.redis.client.pipeline() as calls:
        for seq in range(1, LOG_LENGTH + 1):
            calls.xadd(keys.LOG + address, {"event": '"text":"word","token_id":1}'}, f"{seq}-1")
        calls.hset(keys.RECORD + address, "seq", LOG_LENGTH).execute()


def measure(gateway: Gateway, count: int, hog: Callable[[Gateway], None]) -> dict[str, int]:
    """The longest wait of another key's call to Redis, again and again meanwhile."""
    process = psutil.Process(gateway.pid)
    wall = cpu = memory = 0.0
    with ThreadPoolExecutor(count) as threads:
        calls = [threads.submit(hog, gateway) for _ in range(count)]
        while not all(each.done() for each in calls):
            began, used = time.perf_counter(), sum(process.cpu_times()[:2])
            gateway.http.get("/v1/generations", headers={"x-api-key": "other"}).raise_for_status()
            wall = max(wall, time.perf_counter() - began)
            cpu = max(cpu, sum(process.cpu_times()[:2]) - used)
            memory = max(memory, process.memory_info().rss)
    for each in calls:
        each.result()
    return {
        "longest wait, ms": round(wall * 1000),
        "gateway's CPU in it, ms": round(cpu * 1000),
        "gateway's memory, MB": round(memory / 2**20),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, None) as cluster:
        gateway = cluster.add_gateway(api_keys="hog:hog,other:other", expected_models="tiny")
        write_long_log(cluster, gateway)
        for name, (count, hog) in CROWDS.items():
            if "".join(sys.argv[1:]) in name:
                figures = measure(gateway, count, hog)
                print(json.dumps({"crowd": name, "at once": count} | figures), flush=True)


if __name__ == "__main__":
    main()
