"""What speculation gains and loses: the same chat requests to a system with it and one without.

python -m benchmarks.speculation [--quantize int8]
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.worker import System

NOTICE = """\
The library on Mill Street will be closed from the third of March until the end of the month, while
its roof is repaired. Books that are due in that time may be kept until April, and no fines will be
charged. The reading group that meets on Tuesday evenings will move to the back room of the town
hall, and the story hour for children will be held at the primary school. A van will bring ordered
books to the market square every Friday morning. We are sorry for the trouble, and we hope to
welcome you back to a warmer and drier building.""".replace("\n", " ")
CODE = """\
def total_price(items, tax_rate):
    total = 0
    for item in items:
        if item["quantity"] <= 0:
            raise ValueError("the quantity must be positive")
        total += item["price"] * item["quantity"]
    if total > 100:
        total = total * 0.95
    return round(total * (1 + tax_rate), 2)"""
TOPICS = ["tides", "bread", "chess", "volcanoes", "jazz", "bees", "sleep", "bridges"]
TOPICS += ["coffee", "comets", "maps", "vaccines", "glass", "whales", "money", "trains"]
PERSON = {"type": "object", "additionalProperties": False, "required": ["full_name", "is_retired"]}
PERSON["properties"] = {
    "full_name": {"type": "string", "maxLength": 24},
    "is_retired": {"type": "boolean"},
}
PEOPLE = {
    "name": "people",
    "schema": {"type": "array", "items": PERSON, "minItems": 3, "maxItems": 3},
}


def ask(text: str, max_tokens: int = 128, **options: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0} | options


def workloads(turn: int) -> dict[str, list[dict[str, Any]]]:
    """Each is the requests that are sent at once."""
    topics = [f"Tell me about {topic}." for topic in TOPICS]
    topics += [f"What should a child know about {topic}?" for topic in TOPICS]
    schema = {"type": "json_schema", "json_schema": PEOPLE}
    return {
        "quote": [ask(f"Repeat this notice word for word:\n\n{NOTICE}")],
        "edit text": [ask(f"Correct any spelling mistakes in this notice:\n\n{NOTICE}")],
        "edit code": [
            ask(f"Rename `total` to `amount` in this function:\n\n```python\n{CODE}\n```")
        ],
        "schema": [ask("Invent three people, as JSON.", response_format=schema)],
        "open chat": [ask(topics[turn % len(topics)])],
        "open chat, sampled": [ask(topics[turn % len(topics)], temperature=0.7, seed=turn)],
        "open chat, 32 streams": [ask(topic, 64) for topic in topics],
    }


def count_proposals(system: System) -> list[float]:
    """Those run and those accepted, once the worker's next heartbeat has reported them."""
    time.sleep(0.5)
    text = httpx.get(f"{system.server.url}/metrics").text
    values = {
        s.name: s.value for each in text_string_to_metric_families(text) for s in each.samples
    }
    return [values[f"tokenwire_draft_tokens{kind}_total"] for kind in ("", "_accepted")]


def run(system: System, requests: list[dict[str, Any]], turn: int) -> tuple[float, list[str]]:
    """Seconds until all have ended, and their texts."""

    def send(request: dict[str, Any]) -> str:
        # It differs with each turn, or the prompts would be found in the cache.
        opening = {"role": "system", "content": f"Chat {turn}. You are a helpful assistant."}
        body = request | {"messages": [opening, *request["messages"]], "stream": True}
        reply = http.post("/v1/chat/completions", json=body | {"model": system.server.model})
        lines = [
            line[5:] for line in reply.raise_for_status().iter_lines() if line[:7] == "data: {"
        ]
        return "".join(
            json.loads(line)["choices"][0]["delta"].get("content") or "" for line in lines
        )

    with (
        httpx.Client(base_url=system.server.url, timeout=600) as http,
        ThreadPoolExecutor(len(requests)) as pool,
    ):
        started = time.perf_counter()
        texts = list(pool.map(send, requests))
        return time.perf_counter() - started, texts


def compare(name: str, on: System, off: System, rounds: int) -> None:
    ratios, before = [], count_proposals(on)
    for turn in range(rounds):
        # Always in this order, so that each has been idle for as long as the other.
        results = {system: run(system, workloads(turn)[name], turn) for system in (off, on)}
        if results[on][1] != results[off][1]:
            raise SystemExit(f"{name}: speculation changed a reply")
        ratios.append(results[off][0] / results[on][0])
    proposed, accepted = (now - then for now, then in zip(count_proposals(on), before, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    proposals = f"{accepted:.0f} of {proposed:.0f} proposals accepted"
    print(f"{name}: {statistics.median(ratios):.2f} times ({spread}), {proposals}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", default="")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--workloads", nargs="+", choices=workloads(0), default=workloads(0))
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(System(folder, speculation="auto", quantize=options.quantize)) as on,
        closing(System(folder, speculation="off", quantize=options.quantize)) as off,
    ):
        for name in options.workloads:
            compare(name, on, off, options.rounds)


if __name__ == "__main__":
    main()
