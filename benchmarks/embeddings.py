"""Embedding through Tokenwire, beside sentence-transformers in process and llama-server.

python -m benchmarks.embeddings [--llama-server PROGRAM --gguf FILE]. It starts a worker, Redis, a
gateway and llama-server on loopback, and alternates between them.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import psutil
from sentence_transformers import SentenceTransformer

from tests.support.cluster import TOKENWIRE, Cluster, Process, environment
from tests.support.ports import free_port

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS = 32
WORDS = ["the", "a", "of", "river", "city", "market", "people", "water", "early", "large", "law"]


def texts(count: int, least: int, most: int) -> list[str]:
    """Each word is a token, and the model adds two."""
    draw = random.Random(count)
    return [" ".join(draw.choices(WORDS, k=draw.randint(least, most))) for _ in range(count)]


async def ask(port: int, inputs: list[Any]) -> list[float]:
    """Each call's seconds. By hand, since an HTTP library would take the servers' cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    seconds = []
    for each in inputs:
        body = json.dumps({"model": MODEL, "input": each, "encoding_format": "base64"}).encode()
        began = time.perf_counter()
        writer.write(
            b"POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
            b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        answer = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
        seconds.append(time.perf_counter() - began)
        if head.split()[1] != b"200":
            raise SystemExit(answer.decode())
        if b"connection: close" in head:
            writer.close()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.close()
    return seconds


async def measure_server(port: int, documents: list[str]) -> dict[str, float]:
    (seconds,) = await ask(port, [documents])
    latency = statistics.median(await ask(port, texts(60, 6, 16)))
    queries, began = texts(20 * CLIENTS, 6, 16), time.perf_counter()
    await asyncio.gather(*(ask(port, queries[first::CLIENTS]) for first in range(CLIENTS)))
    return {
        "documents a second": len(documents) / seconds,
        "one query, ms": latency * 1000,
        f"queries a second from {CLIENTS} clients": len(queries) / (time.perf_counter() - began),
    }


def measure_library(model: Any, documents: list[str]) -> dict[str, float]:
    def timed(inputs: Any) -> float:
        began = time.perf_counter()
        model.encode(inputs, show_progress_bar=False)
        return time.perf_counter() - began

    return {
        "documents a second": len(documents) / timed(documents),
        "one query, ms": 1000 * statistics.median(map(timed, texts(60, 6, 16))),
    }


async def beside_a_large_call(port: int) -> float:
    """The longest wait of ten queries, after which the large call hangs up."""
    large = asyncio.create_task(ask(port, [texts(2048, 40, 172)]))
    waits = []
    for query in texts(10, 6, 16):
        await asyncio.sleep(0.2)
        waits += await ask(port, [query])
    large.cancel()
    return max(waits)


def start_llama_server(pool: Any, program: str, gguf: str) -> int:
    port, threads = free_port(), psutil.cpu_count(logical=False)
    options = f"--embeddings --host 127.0.0.1 --port {port} -t {threads} -np {CLIENTS} -ub 2048"
    command = [program, "-m", gguf, *options.split(), "-c", str(512 * CLIENTS)]
    pool.processes.append(server := Process(command, pool.folder / "llama-server.log"))
    server.wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}/health").is_success)
    return port


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", help="the program")
    parser.add_argument("--gguf", help="the same model in F16, for llama-server")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--documents", type=int, default=512)
    arguments = parser.parse_args()
    if bool(arguments.llama_server) != bool(arguments.gguf):
        parser.error("--llama-server and --gguf go together")
    documents = texts(arguments.documents, 40, 172)
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    with TemporaryDirectory() as folder, Cluster(Path(folder), MODEL) as pool:
        settings = environment(model=MODEL, device="cpu", redis_url=pool.redis.url)
        worker = Process([*TOKENWIRE, "worker"], pool.folder / "worker.log", settings)
        pool.processes.append(worker)
        ports = {"Tokenwire": pool.add_gateway().port}
        library = SentenceTransformer(MODEL, device="cpu")
        worker.wait_until(pool.bus.workers)
        if arguments.gguf:
            ports["llama-server"] = start_llama_server(pool, arguments.llama_server, arguments.gguf)
        for _ in range(arguments.rounds):
            runs = {name: asyncio.run(measure_server(at, documents)) for name, at in ports.items()}
            runs["sentence-transformers"] = measure_library(library, documents)
            for name, run in runs.items():
                for figure, value in run.items():
                    figures[figure, name].append(value)
        for (figure, name), values in sorted(figures.items()):
            print(f"{figure}: {name}", *(f"{value:.1f}" for value in values))
        wait = asyncio.run(beside_a_large_call(ports["Tokenwire"]))
        print(f"longest wait of a query beside 2,048 documents: {wait * 1000:.0f} ms")


if __name__ == "__main__":
    main()
