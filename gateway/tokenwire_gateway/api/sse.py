"""The framing of server-sent events."""

from typing import Any

from pydantic_core import to_json

HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
)
KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"


def frame(line: bytes, name: str | None = None) -> bytes:
    """An event whose data is one line."""
    head = f"event: {name}\n".encode() if name else b""
    return head + b"data: " + line + b"\n\n"


def json_frame(payload: dict[str, Any], name: str | None = None) -> bytes:
    return frame(to_json(payload), name)
