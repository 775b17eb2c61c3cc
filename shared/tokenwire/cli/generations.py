"""`tokenwire ps` and `tokenwire stop`: every key's open generations, for an operator."""

import json
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from rich.console import Console

from tokenwire.cli.remote import fetch
from tokenwire.cli.report import print_table
from tokenwire.cli.terminal import complain
from tokenwire.errors import TokenwireError
from tokenwire.settings import ClientSettings

_ROUTE = "/v1/admin/generations"
_NAMES = ["id", "key", "subject", "model", "state", "worker"]
_PAGE = 200

Filters = dict[str, str | None]


def show(settings: ClientSettings, filters: Filters, limit: int, as_json: bool) -> None:
    _print(_read(settings, filters, limit), as_json)


def watch(settings: ClientSettings, filters: Filters, limit: int, as_json: bool) -> None:
    with suppress(KeyboardInterrupt):
        while True:
            try:
                listing = _read(settings, filters, limit)
                if not as_json:
                    Console().clear()
                _print(listing, as_json, indent=None)
            except TokenwireError as error:
                if error.code != "unavailable":
                    raise
                complain(error)
            time.sleep(1)


def stop(settings: ClientSettings, filters: Filters) -> None:
    if not settings.api_key and (filters["id"] or filters["subject"]):
        filters = filters | {"key": filters["key"] or ""}  # with keys off, the one name there is
    print("stopped", fetch(settings, f"{_ROUTE}/stop", filters)["stopped"])


def _read(settings: ClientSettings, filters: Filters, limit: int) -> dict[str, Any]:
    query: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
    # By key, subject and id, since one that changes its state may be on two pages.
    found: dict[tuple[str, ...], Any] = {}
    while True:
        query["limit"] = min(limit - len(found), _PAGE)
        page = fetch(settings, f"{_ROUTE}?{urlencode(query)}")
        found |= {(each["key"], each["subject"], each["id"]): each for each in page["data"]}
        if not page["has_more"] or len(found) >= limit:
            return {"data": list(found.values()), "has_more": page["has_more"]}
        query["after"] = page["next"]


def _print(listing: dict[str, Any], as_json: bool, indent: int | None = 2) -> None:
    if as_json:
        print(json.dumps(listing, indent=indent), flush=True)
        return
    rows = [
        [*map(each.get, _NAMES), timedelta(0, each["age_ms"] // 1000), each["completion_tokens"]]
        for each in listing["data"]
    ]
    print_table([*_NAMES, "age", "tokens"], rows)
    if listing["has_more"]:
        print(f"These are the first {len(rows)}; --limit shows more.", file=sys.stderr)
