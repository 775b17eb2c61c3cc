"""The two files of `tokenwire batch`, in OpenAI's forms: a request or a result on each line."""

import json
import secrets
import sys
from collections.abc import Iterator
from itertools import count
from typing import Any, BinaryIO, NamedTuple

from tokenwire.errors import SetupError
from tokenwire.limits import REQUEST_BYTES

ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/generations",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
)

_RESULT_START = b'{"id": "batch_req_'


class Line(NamedTuple):
    """Where a request is. Its body stays in the file, which may be larger than memory."""

    custom_id: str
    number: int
    offset: int


def check_requests(file: BinaryIO) -> list[Line]:
    if not file.seekable():
        raise SetupError(f"{file.name}: must be a file, since it is read twice")
    lines: dict[str, Line] = {}
    for number in count(1):
        offset = file.tell()
        if request := _next_request(file, number):
            line = Line(request["custom_id"], number, offset)
            if (first := lines.setdefault(line.custom_id, line)) is not line:
                raise _bad(file, number, f"line {first.number} has the same custom_id")
        elif file.tell() == offset:
            break
    return list(lines.values())


def read_request(file: BinaryIO, line: Line) -> dict[str, Any]:
    file.seek(line.offset)
    request = _next_request(file, line.number)
    if not request or request["custom_id"] != line.custom_id:
        raise _bad(file, line.number, "the file has changed; run the command again")
    return request


def _next_request(file: BinaryIO, number: int) -> dict[str, Any] | None:
    """None for a blank line, and at the end."""
    if len(data := file.readline(REQUEST_BYTES + 1)) > REQUEST_BYTES:
        raise _bad(file, number, f"a request may have at most {REQUEST_BYTES} bytes")
    try:
        if not (text := data.decode("utf-8-sig").strip()):
            return None
        request: dict[str, Any] = json.loads(text)
    except UnicodeDecodeError:
        raise _bad(file, number, "not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("line 1 ", "")
        raise _bad(file, number, f"each line must be one JSON object: {reason}") from None
    if problem := _problem(request):
        raise _bad(file, number, problem)
    return request


def _problem(request: Any) -> str | None:
    if not isinstance(request, dict):
        return "each line must be one JSON object"
    if not (isinstance(request.get("custom_id"), str) and request["custom_id"]):
        return "custom_id must be a string, and not empty"
    if request.get("method", "POST") not in ("POST", "post"):
        return "method must be POST"
    if request.get("url") not in ROUTES:
        return f"url must be one of {', '.join(ROUTES)}"
    if not isinstance(request.get("body"), dict):
        return "body must be an object"
    for name in filter(request["body"].get, ("stream", "background")):
        return f"body.{name} can't be set, since a result is a whole answer"
    return None


def _bad(file: BinaryIO, number: int, problem: str) -> SetupError:
    return SetupError(f"{file.name}, line {number}: {problem}")


def take_over_results(file: BinaryIO) -> Iterator[tuple[str, int]]:
    """Each result's `custom_id` and status: the only record of what is done.

    The file stays locked. A line that a kill cut short is removed.
    """
    if not file.seekable():
        raise SetupError(f"{file.name}: must be a file, since a second run reads it")
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"{file.name}: another `tokenwire batch` is writing it") from None
    file.seek(0)
    text = b"\n"
    for number, text in enumerate(file, 1):
        try:
            if text.strip():
                result = json.loads(text)
                yield str(result["custom_id"]), result["response"]["status_code"]
        except (ValueError, LookupError, TypeError, RecursionError):
            if text.endswith(b"\n") or not _RESULT_START.startswith(text[: len(_RESULT_START)]):
                raise _bad(file, number, "not a batch's result") from None
            file.truncate(file.tell() - len(text))
            return
    if not text.endswith(b"\n"):
        file.write(b"\n")


def add_result(file: BinaryIO, line: Line, status: int, request_id: str | None, body: Any) -> None:
    result = {
        "id": f"batch_req_{secrets.token_hex(12)}",
        "custom_id": line.custom_id,
        "response": {"status_code": status, "request_id": request_id, "body": body},
        "error": None,
    }
    file.write(json.dumps(result).encode() + b"\n")
    file.flush()
