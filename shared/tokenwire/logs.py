"""Log output, the same for every process."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from tokenwire.settings import ServiceSettings, misspelt_variables

# Below warnings these write a line per task or per frame, and frames hold prompts.
_TALKATIVE = (
    "celery",
    "kombu",
    "httpx",
    "httpx2",
    "httpcore",
    "numba",
    "uvicorn",
    "websockets",
    "tornado",
    "flower",
)


def about(generation_id: str | None, **details: str | int | None) -> dict[str, Any]:
    """The `extra` of a line: the generation that it concerns, and further named values."""
    given = {name: value for name, value in details.items() if value is not None}
    return {"generation": generation_id, "details": given}


class _Formatter(logging.Formatter):
    """Writes a log record as a line of text or of JSON."""

    def __init__(self, role: str, as_json: bool) -> None:
        super().__init__()
        self._role, self._as_json = role, as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "role": self._role,
            "level": record.levelname.lower(),
            "generation": getattr(record, "generation", None),
            "message": super().format(record),
        }
        present = {name: value for name, value in fields.items() if value is not None}
        details = getattr(record, "details", {})
        if self._as_json:
            return json.dumps(present | details)
        pairs = (f"{name}={_quoted(str(value))}" for name, value in details.items())
        return " ".join([*present.values(), *pairs])


def _quoted(text: str) -> str:
    """A caller's text can neither start a line nor pass for another value."""
    return text if re.fullmatch(r"[\w./{}:@-]+", text, re.ASCII) else json.dumps(text)


def configure_logging(settings: ServiceSettings, role: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(role, settings.log_format == "json"))
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _TALKATIVE:
        logging.getLogger(name).setLevel(logging.WARNING)
    for hint in misspelt_variables():
        logging.warning("%s", hint)
