"""Alternates Tokenwire and other servers on one workload, and reports the medians.

python -m benchmarks.compare Tokenwire=http://127.0.0.1:8000 llama-server=http://127.0.0.1:8080
"""

import argparse
import json
import statistics
from itertools import cycle
from pathlib import Path
from typing import Any

from rich.progress import track

from tokenwire.cli.load import Server, run_load
from tokenwire.cli.workload import Workload
from tokenwire.settings import DEFAULT_MODEL

Medians = dict[str, dict[int, dict[str, Any]]]  # by server, streams and figure

_OURS, _OTHERS = ["#0d8073", "#7cc7bd"], ["#6b7280", "#9ca3af", "#d1d5db"]


def measure(options: argparse.Namespace) -> Medians:
    servers = {
        name: Server(url, options.model) for name, url in (s.split("=", 1) for s in options.servers)
    }
    body = {"max_tokens": options.max_tokens} | json.loads(options.options)
    workload = Workload(options.prompt_tokens, body, options.chat)
    for server in servers.values():
        run_load(server, Workload(8, body | {"max_tokens": 4}, options.chat), requests=2, streams=2)
    runs: dict[tuple[str, int], list[dict[str, Any]]] = {}
    plan = [(name, n) for _ in range(options.rounds) for n in options.streams for name in servers]
    for name, streams in track(plan, "Measuring", transient=True, refresh_per_second=1):
        run = run_load(servers[name], workload, max(options.requests, streams), streams)
        if run["errors"]:
            raise SystemExit(f"{name}: {run['first_error']}")
        runs.setdefault((name, streams), []).append(run)
    medians: Medians = {name: {} for name in servers}
    for (name, streams), rounds in runs.items():
        rates = [run["tokens_per_second"] for run in rounds]
        medians[name][streams] = {
            "tokens/s": statistics.median(rates),
            "range": (min(rates), max(rates)),
            "first token ms": statistics.median(run["first_token_ms"]["p50"] for run in rounds),
            "tokens/reply": statistics.median(run["tokens"] / run["requests"] for run in rounds),
        }
    return medians


def plot(medians: Medians, path: Path) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
    titles = {"tokens/s": "Tokens per second", "first token ms": "Median time to first token, ms"}
    width, ours, others = 0.9 / len(medians), cycle(_OURS), cycle(_OTHERS)
    colors = {name: next(ours if name.startswith("Tokenwire") else others) for name in medians}
    for panel, (measure, title) in zip(panels, titles.items(), strict=True):
        for index, (name, rows) in enumerate(medians.items()):
            places = [place + index * width for place in range(len(rows))]
            values = [row[measure] for row in rows.values()]
            bars = panel.bar(places, values, width, label=name, color=colors[name])
            panel.bar_label(bars, fmt="%.0f", fontsize=8)
        labels = [f"{streams} stream{'s' * (streams > 1)}" for streams in rows]
        panel.set_xticks([place + 0.45 - width / 2 for place in range(len(rows))], labels)
        panel.set(title=title, yticks=[], ymargin=0.12)
        panel.spines[["top", "right", "left"]].set_visible(False)
    panels[1].legend(frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--requests", type=int, default=3, help="in a run, or one per stream")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=58)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--options", default='{"temperature": 0, "ignore_eos": true}')
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("--plot", type=Path, help="a PNG to draw; needs matplotlib")
    options = parser.parse_args()
    medians = measure(options)
    print(json.dumps(medians))
    if options.plot:
        plot(medians, options.plot)


if __name__ == "__main__":
    main()
