"""Errors as HTTP responses, in OpenAI's shape."""

import math
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenwire.errors import TokenwireError

_STATUS = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "unauthorized": 401,
    "model_not_found": 404,
    "not_found": 404,
    "conflict": 409,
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
    return JSONResponse(error_body(error), status or _STATUS.get(error.code, 500), headers)


def install(api: FastAPI) -> None:
    @api.exception_handler(TokenwireError)
    async def refused(request: Request, error: TokenwireError) -> JSONResponse:
        return error_response(error)

    @api.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> JSONResponse:
        code = "not_found" if error.status_code == 404 else "invalid_request"
        message = f"{request.method} {request.url.path[:200]}: {error.detail}"
        response = error_response(TokenwireError(code, message), error.status_code)
        response.headers.update(error.headers or {})
        return response
