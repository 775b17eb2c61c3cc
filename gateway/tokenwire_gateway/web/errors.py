"""Errors as HTTP responses. The gateway's own routes use OpenAI's shape too."""

import math
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenwire.errors import TokenwireError, invalid

_STATUS = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "constraint_violation": 400,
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


def error_body(error: TokenwireError) -> dict[str, Any]:
    status = _STATUS.get(error.code, 500)
    kind = _TYPE.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def error_response(error: TokenwireError, status: int | None = None) -> JSONResponse:
    headers = {}
    if error.retry_after:
        headers["retry-after"] = str(math.ceil(error.retry_after))
    elif error.code == "unauthorized":
        headers["www-authenticate"] = "Bearer"
    elif error.code in ("engine_error", "timeout"):
        headers["x-should-retry"] = "false"  # the SDK would run the whole generation twice more
    return JSONResponse(error_body(error), status or _STATUS.get(error.code, 500), headers)


def add_handlers(api: FastAPI) -> None:
    @api.exception_handler(TokenwireError)
    async def refused(request: Request, error: TokenwireError) -> JSONResponse:
        return error_response(error)

    @api.exception_handler(RequestValidationError)
    async def bad_query(request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        name, given = first["loc"][-1], str(first["input"])[:80]
        return error_response(invalid(f"{name}: {first['msg']}, got {given!r}", name))

    @api.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> JSONResponse:
        code = "not_found" if error.status_code == 404 else "invalid_request"
        message = f"{request.method} {request.url.path[:200]}: {error.detail}"
        response = error_response(TokenwireError(code, message), error.status_code)
        response.headers.update(error.headers or {})
        return response
