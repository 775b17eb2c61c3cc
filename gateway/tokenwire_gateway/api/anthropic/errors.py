"""Failures, as Anthropic's clients expect them."""

from typing import Any

from tokenwire.errors import TokenwireError
from tokenwire_gateway.streams.readable import NO_IMAGES

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: TokenwireError, status: int) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    message = error.message
    if error.code == "context_length_exceeded":  # clients shorten a conversation on these words
        message = f"prompt is too long: {message}"
    # On these, Claude Code drops the file and goes on. The first must be the whole message.
    elif message.endswith(NO_IMAGES):
        message = message.removeprefix(f"{error.param}: ")
    elif "can't read an image" in message:
        message = f"Could not process image: {message}"
    elif "can't read a file of type application/pdf" in message:
        message += "; it does not support PDF input"
    fields: dict[str, Any] = {"type": kind, "message": message, "code": error.code}
    if error.param == "thread":  # on this, the SDK's tool runner sends whole conversations instead
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}
