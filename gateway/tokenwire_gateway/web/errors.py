"""Errors as HTTP responses. The gateway's own routes use OpenAI's shape too."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenwire.errors import TokenwireError, invalid
from tokenwire_gateway.access.calls import note_error

_STATUS = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "constraint_violation": 400,
    "previous_response_not_found": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "rate_limited": 429,
    "overloaded": 429,
    "unavailable": 503,
    "timeout": 504,
}
_TYPE = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_NO_RETRY = {"x-should-retry": "false"}
_LONGEST_RETRY_SECONDS = 60

Shape = Callable[[TokenwireError, int], dict[str, Any]]  # of an error's body, given its status
Shapes = Mapping[str, Shape]  # of the dialects that have their own, by path prefix


def status_of(error: TokenwireError) -> int:
    return _STATUS.get(error.code, 500)


def headers_of(error: TokenwireError) -> dict[str, str]:
    if error.retry_after:
        wait = {"retry-after": str(math.ceil(error.retry_after))}
        # Anthropic's SDK sleeps for as long as it is told: for a spent budget, until midnight.
        return wait | _NO_RETRY if error.retry_after > _LONGEST_RETRY_SECONDS else wait
    if error.code == "unauthorized":
        return {"www-authenticate": "Bearer"}
    # The SDKs would try these twice more, and for the first two run the whole generation again.
    if error.code in ("engine_error", "timeout", "conflict"):
        return dict(_NO_RETRY)
    return {}


def error_body(error: TokenwireError) -> dict[str, Any]:
    status = status_of(error)
    kind = _TYPE.get(status, "invalid_request_error" if status < 500 else "server_error")
    message = error.message
    if error.code == "context_length_exceeded":  # LangChain goes by these words, not by the code
        message += ". The prompt is too long: it exceeds the context window"
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def error_response(
    error: TokenwireError, status: int | None = None, shape: Shape | None = None
) -> JSONResponse:
    status = status or status_of(error)
    body = shape(error, status) if shape else error_body(error)
    return JSONResponse(body, status, headers_of(error))


def refusal(
    path: str, shapes: Shapes, error: TokenwireError, status: int | None = None
) -> JSONResponse:
    """An error in the shape of the dialect that `path` belongs to."""
    note_error(error.code)
    own = (shape for prefix, shape in shapes.items() if path.startswith(prefix))
    return error_response(error, status, next(own, None))


def add_handlers(api: FastAPI, shapes: Shapes) -> None:
    @api.exception_handler(TokenwireError)
    async def refused(request: Request, error: TokenwireError) -> JSONResponse:
        return refusal(request.scope["path"], shapes, error)

    @api.exception_handler(RequestValidationError)
    async def bad_query(request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        name, given = first["loc"][-1], str(first["input"])[:80]
        return await refused(request, invalid(f"{name}: {first['msg']}, got {given!r}", name))

    @api.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> JSONResponse:
        path = request.scope["path"]
        code = "not_found" if error.status_code == 404 else "invalid_request"
        message = f"{request.method} {path[:200]}: this route is unsupported ({error.detail})"
        response = refusal(path, shapes, TokenwireError(code, message), error.status_code)
        response.headers.update(error.headers or {})
        return response
