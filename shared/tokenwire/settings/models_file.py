"""The models that `up` serves: those of `--model`, or the tables in the file of `--config`."""

import difflib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenwire.errors import SetupError
from tokenwire.settings.loading import first_mistake
from tokenwire.settings.toml import parse_toml, read_toml
from tokenwire.settings.up import UpSettings
from tokenwire.settings.worker import WorkerSettings

_IN_A_TABLE = {*WorkerSettings.model_fields, "workers"} - {"redis_url", "served_name", "place"}
_OF_ONE_MODEL = ("served_name", "aliases")


def models_of(settings: UpSettings) -> dict[str, UpSettings]:
    """The settings of each model's workers, by served name."""
    given = settings.model_dump(exclude_unset=True)
    if settings.config:
        for name in filter(given.__contains__, ("model", *_OF_ONE_MODEL)):
            raise SetupError(f"{_spellings(name)} can't go with --config, whose tables say that")
        return _read(settings.config, given)
    if len(set(settings.model)) > 1:
        for name in filter(given.__contains__, _OF_ONE_MODEL):
            raise SetupError(f"{_spellings(name)} is for one model; for several, use --config")
    return {
        settings.served_name or model: settings.model_copy(update={"model": [model]})
        for model in settings.model
    }


def _spellings(name: str) -> str:
    return f"--{name.replace('_', '-')} or TOKENWIRE_{name.upper()}"


def _read(path: Path, shared: dict[str, Any]) -> dict[str, UpSettings]:
    models: dict[str, UpSettings] = {}
    claimed: dict[str, str] = {}
    for name, table in parse_toml(path, read_toml(path)).items():
        if not isinstance(table, dict):
            raise SetupError(f"{path}: {name} is in no table; begin each model with [SERVED-NAME]")
        try:
            models[name] = _settings_of(name, table, shared)
        except SetupError as error:
            raise SetupError(f"{path}: [{name}] {error}") from None
        for alias in models[name].aliases:
            if claimed.setdefault(alias, name) != name:
                both = f"[{claimed[alias]}] and [{name}]"
                raise SetupError(f"{path}: {alias} is an alias of both {both}")
    if not models:
        raise SetupError(f"{path}: has no model; begin each with [SERVED-NAME]")
    return models


def _settings_of(name: str, table: dict[str, Any], shared: dict[str, Any]) -> UpSettings:
    for field, value in table.items():
        if field in _IN_A_TABLE:
            continue
        if isinstance(value, dict):
            raise SetupError(f'a name with a dot needs quotes: ["{name}.{field}"]')
        if field in UpSettings.model_fields:
            raise SetupError(f"{field}: not a setting that a model's table can have")
        close = difflib.get_close_matches(field.lower(), _IN_A_TABLE, n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise SetupError(f"{field}: unknown setting{hint}")
    if not name.strip():
        raise SetupError("needs a name")
    if not isinstance(table.get("model"), str) or "," in table["model"]:
        raise SetupError('needs model = "one hub name or folder"')
    values: dict[str, Any] = shared | table | {"served_name": name}
    try:
        settings = UpSettings(**values)
    except ValidationError as error:
        raise SetupError(": ".join(first_mistake(UpSettings, error))) from None
    settings.check_upstream()
    return settings
