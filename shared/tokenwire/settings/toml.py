"""Reads an operator's TOML file: the keys, or the models."""

import tomllib
from pathlib import Path
from typing import Any

from tokenwire.errors import SetupError


def read_toml(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def parse_toml(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: not valid TOML: {error}") from None
