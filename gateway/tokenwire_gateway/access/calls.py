"""The call that is being served, for whatever must name it: its log line, a generation's record."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class ServedCall:
    """An HTTP request, a socket, or one generation's command on a socket."""

    request_id: str
    method: str  # HTTP's, or a command's name
    route: str | None = None
    traceparent: str | None = None
    key: str | None = None  # its name, once the caller is known
    subject: str | None = None
    generation: str | None = None
    status: int | None = None
    error: str | None = None
    close_code: int | None = None
    left_out: int | None = None  # how many parts of its conversation became notes
    routine: bool = False  # a probe or a static file, which is logged only for debugging


current_call: ContextVar[ServedCall | None] = ContextVar("current_call", default=None)


def note_error(code: str) -> None:
    """Put an error in the current call's log line."""
    if call := current_call.get():
        call.error = code
