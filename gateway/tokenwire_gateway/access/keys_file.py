"""Reads the keys file: TOML, with a table for each key's name. No error repeats a value."""

import difflib
import re
from pathlib import Path

from pydantic import Field, ValidationError, field_validator
from pydantic_core import ErrorDetails

from tokenwire.bus.accounts.account import Limits
from tokenwire.errors import SetupError
from tokenwire.settings.gateway import KEY_PATTERN
from tokenwire.settings.toml import parse_toml
from tokenwire_gateway.access.policy import Policy, Webhook


class Table(Policy):
    keys: list[str] = Field(repr=False)

    @field_validator("keys")
    @classmethod
    def _fit_a_header(cls, keys: list[str]) -> list[str]:
        if not all(re.fullmatch(KEY_PATTERN, key) for key in keys):
            raise ValueError("each must be ASCII with no space, and not empty")
        return keys


def parse(path: Path, text: str) -> dict[str, Table]:
    parsed = {}
    for number, (name, table) in enumerate(parse_toml(path, text).items(), 1):
        if not isinstance(table, dict):
            raise SetupError(f"{path}: entry {number} is no table; begin each name with [NAME]")
        if not re.fullmatch(r"[^:\s]([^:]*[^:\s])?", name):
            message = "a name may not be empty, hold a colon, or begin or end with a space"
            raise SetupError(f"{path}: table {number}: {message}")
        try:
            parsed[name] = Table.model_validate(table)
        except ValidationError as error:
            # A misspelt field is the cause of a missing one.
            first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
            raise SetupError(f"{path}: [{name}] {_describe(first)}") from None
    return parsed


def _describe(error: ErrorDetails) -> str:
    *parents, field = map(str, error["loc"])
    place = ".".join([*parents, field])
    if error["type"] == "extra_forbidden":
        model = Table if not parents else Webhook if parents == ["webhook"] else Limits
        close = difflib.get_close_matches(field, model.model_fields, n=1)
        if not close and not re.fullmatch(r"[a-z_]{1,24}", field):
            return 'has an unknown field that may be a key; list keys as keys = ["KEY"]'
        return f"{place}: unknown field" + (f"; did you mean {close[0]}?" if close else "")
    reason = "must be a table" if error["type"] == "model_type" else error["msg"]
    return f"{place}: {reason.removeprefix('Value error, ')}"
