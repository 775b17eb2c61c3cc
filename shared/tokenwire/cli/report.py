"""The commands that print a table."""

import json
import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from tokenwire.cli.load import Server, run_load
from tokenwire.cli.remote import fetch, gateway_url, headers
from tokenwire.cli.workload import Workload
from tokenwire.errors import TokenwireError
from tokenwire.settings import ClientSettings


def status(settings: ClientSettings, as_json: bool) -> None:
    pool = fetch(settings, "/v1/status")
    if as_json:
        print(json.dumps(pool, indent=2))
        return
    columns = ["model", "kind", "workers", "queued", "running", "free_slots"]
    print_table(columns, [[model.get(name) for name in columns] for model in pool["models"]])
    print()
    rows = [
        [
            *(worker[name] for name in ("name", "model", "device", "backend")),
            "{busy}/{slots}".format(**worker) + " draining" * worker["draining"],
            f"{worker['pages_used'] / worker['pages']:.0%}" if worker["pages"] else "-",
        ]
        for worker in pool["workers"]
    ]
    print_table(["worker", "model", "device", "back end", "busy", "cache"], rows)
    if cells := pool.get("cells"):
        print()
        rows = [
            [cell["name"], cell["state"], len(cell["workers"]), cell["queued"], cell["running"]]
            for cell in cells
        ]
        print_table(["cell", "state", "workers", "queued", "running"], rows)


def bench(
    settings: ClientSettings,
    model: str | None,
    workload: Workload,
    streams: list[int],
    rate: float | None,
    requests: int | None,
    as_json: bool,
) -> None:
    if model is None:
        if not (served := fetch(settings, "/v1/models")["data"]):
            raise TokenwireError("unavailable", "the server lists no model; give --model")
        model = served[0]["id"]
    server, results = Server(gateway_url(settings), model, headers(settings)), []
    if error := run_load(server, workload, requests=1, streams=1)["first_error"]:
        raise TokenwireError("unavailable", f"the warm-up request failed: {error}")
    notes = Console(stderr=True)
    for count in [None] if rate else streams:
        total = requests or max(8, 2 * count if count else round(10 * (rate or 0)))
        with Progress(console=notes, transient=True, disable=not notes.is_terminal) as bar:
            bar.add_task(f"{count} at once" if count else f"{rate} a second", total=total)
            results.append(
                run_load(server, workload, total, count, rate, lambda: bar.advance(bar.task_ids[0]))
            )
    if as_json:
        print(json.dumps({"url": server.url, "model": model, "runs": results}, indent=2))
    else:
        _print_runs(results, "rate" if rate else "streams")
    if error := next((run["first_error"] for run in results if run["errors"]), None):
        print(f"tokenwire: some requests failed, the first with: {error}", file=sys.stderr)
        sys.exit(1)


def _print_runs(runs: list[dict[str, Any]], load: str) -> None:
    rows = [
        [
            *(run[name] for name in (load, "requests", "errors", "tokens_per_second")),
            *(
                "{p50} / {p99}".format(**run[name]).replace("None", "-")
                for name in ("first_token_ms", "between_tokens_ms")
            ),
        ]
        for run in runs
    ]
    timings = ["first token\nms p50 / p99", "between tokens\nms p50 / p99"]
    print_table([load, "requests", "errors", "tokens/s", *timings], rows)


def print_table(columns: list[str], rows: list[list[Any]]) -> None:
    table = Table(
        *(Column(name, overflow="fold") for name in columns),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        show_edge=False,
    )
    for row in rows:
        table.add_row(*map(printable, row))
    # In a pipe, no cell is cut short.
    width = None if sys.stdout.isatty() else 10_000
    Console(markup=False, emoji=False, width=width).print(table)


def printable(value: Any) -> str:
    """A subject could hold a terminal's control sequences."""
    text = "-" if value in (None, "") else str(value)
    return text if text.isprintable() else json.dumps(text)
