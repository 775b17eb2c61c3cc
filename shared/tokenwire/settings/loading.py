"""Loads a role's settings, or names the flag or variable that is wrong."""

import difflib
import os
import re
from pathlib import Path
from typing import Any, TypeVar

from dotenv import dotenv_values
from dotenv.parser import Binding, parse_stream
from pydantic import ValidationError

from tokenwire.errors import SetupError
from tokenwire.settings.base import PREFIX, Settings
from tokenwire.settings.up import UpSettings

Role = TypeVar("Role", bound=Settings)

# Libraries read these from the environment alone: the hub's client, and OpenTelemetry.
_LIBRARY_PREFIXES = ("HF_", "OTEL_")
# What Kubernetes adds to each pod for a Service whose name begins with tokenwire.
_SERVICE_LINK = re.compile(
    rf"{PREFIX}(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT_\d+_[A-Z]+\w*=|PORT=(tcp|udp|sctp)://)"
)


def load_settings(role: type[Role], /, **flags: Any) -> Role:
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    _drop_service_links()
    try:
        if Path(".env").is_file():
            _check_env_file()
            _export_library_variables()
        return role(**given)
    except ValidationError as error:
        name, mistake = first_mistake(role, error)
        source = "--" + name.replace("_", "-") if name in given else PREFIX + name.upper()
        raise SetupError(f"{source}: {mistake}") from None
    except OSError as error:
        raise SetupError(f".env: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(".env: not UTF-8 text; save it as UTF-8") from None


def first_mistake(role: type[Settings], error: ValidationError) -> tuple[str, str]:
    """A setting's name, and what is wrong with its value. A secret is not repeated."""
    first = error.errors()[0]
    name = str(first["loc"][0])
    value = f", got {first['input']!r}" if role.model_fields[name].repr else ""
    return name, first["msg"].removeprefix("Value error, ") + value


def misspelt_variables() -> list[str]:
    """Only worth a warning: another program may have set them."""
    names = (name.upper() for name in os.environ)
    return [hint for name in names if name.startswith(PREFIX) and (hint := _misspelling(name))]


def _misspelling(name: str) -> str | None:
    known = [PREFIX + field.upper() for field in UpSettings.model_fields]
    (closest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
    return None if name == closest else f"{name} is no setting; did you mean {closest}?"


def _check_env_file() -> None:
    """dotenv skips what it can't use, which could leave a gateway without its keys."""
    with open(".env", encoding="utf-8-sig") as file:
        name = None
        for entry in parse_stream(file):
            before = name
            name = re.search(rf"^\s*(?:EXPORT\s+)?({PREFIX}\w*)", entry.original.string.upper())
            if before and not name and _is_stray(entry):
                raise SetupError(f".env: write all of {before[1]} on one line, or in quotes")
            if name and (entry.error or entry.value is None):
                raise SetupError(f".env: write {name[1]}=value, with any quotes around all of it")
            if name and (hint := _misspelling((entry.key or "").upper())):
                raise SetupError(f".env: {hint}")


def _is_stray(entry: Binding) -> bool:
    """Neither a variable nor a comment, as the second line of a list is."""
    if entry.key is None:
        return entry.error
    return entry.value is None or not re.fullmatch(r"[\w.-]+", entry.key)


def _export_library_variables() -> None:
    for name, value in dotenv_values(".env", encoding="utf-8-sig").items():
        if value and name.startswith(_LIBRARY_PREFIXES):
            os.environ.setdefault(name, value)


def _drop_service_links() -> None:
    for name, value in list(os.environ.items()):
        if _SERVICE_LINK.match(f"{name}={value}"):
            del os.environ[name]
