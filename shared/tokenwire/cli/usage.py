"""`tokenwire usage`."""

import csv
import json
import sys
from typing import Any, Literal
from urllib.parse import urlencode

from tokenwire.cli.remote import fetch
from tokenwire.cli.report import print_table
from tokenwire.settings import ClientSettings

_NAMES = ["day", "key", "subject", "model"]
_COLUMNS = [*_NAMES, "requests", "prompt_tokens", "cached_tokens", "completion_tokens"]


def show_usage(
    settings: ClientSettings,
    first: str | None,
    last: str | None,
    form: Literal["table", "json", "csv"],
) -> None:
    query = {name: day for name, day in {"from": first, "to": last}.items() if day}
    page = fetch(settings, f"/v1/usage?{urlencode(query)}")
    rows = page["data"]
    while page["has_more"]:
        page = fetch(settings, f"/v1/usage?{urlencode(query | {'after': page['next']})}")
        rows += page["data"]
    if form == "json":
        print(json.dumps({"data": rows}, indent=2))
    elif form == "csv":
        cells = ([_as_cell(row[name]) for name in _COLUMNS] for row in rows)
        csv.writer(sys.stdout).writerows([_COLUMNS, *cells])
    else:
        print_table(_COLUMNS, [[row[name] for name in _COLUMNS] for row in rows])


def _as_cell(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n'"))
    return f"'{value}" if is_risky else value
