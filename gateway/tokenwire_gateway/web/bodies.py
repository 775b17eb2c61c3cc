"""Reads request bodies within the limits, and tells OpenAPI what they are.

FastAPI's own reading has no limit, and its errors repeat the input, prompt and all.
"""

from typing import Any

from fastapi import FastAPI, Request
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import ClientDisconnect

from tokenwire import limits
from tokenwire.errors import TokenwireError, invalid
from tokenwire.validation import Model, parse_object, validate

_SCHEMAS = "#/components/schemas/"
_referenced: list[type[BaseModel]] = []


async def read_body(request: Request, model: type[Model]) -> Model:
    content_length = int(request.headers.get("content-length", 0))
    body = bytearray()
    try:
        if content_length <= limits.MESSAGE_BYTES:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.MESSAGE_BYTES:
                    break
    except ClientDisconnect:
        raise invalid("the body was cut short") from None
    if (size := max(content_length, len(body))) > limits.MESSAGE_BYTES:
        message = f"a body may have at most {limits.MESSAGE_BYTES} bytes, got {size}"
        raise TokenwireError("too_large", message)
    return validate(model, parse_object(bytes(body)))


def schema_reference(model: type[BaseModel]) -> dict[str, str]:
    _referenced.append(model)
    return {"$ref": _SCHEMAS + model.__name__}


def request_body(model: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    content = {"application/json": {"schema": schema_reference(model)}}
    return {"requestBody": {"required": True, "content": content}}


def add_schemas(api: FastAPI) -> None:
    """Put the schemas that routes refer to on the OpenAPI page."""
    generate = api.openapi

    def openapi() -> dict[str, Any]:
        models = [(model, "validation") for model in _referenced]
        _, schemas = models_json_schema(models, ref_template=_SCHEMAS + "{model}")  # type: ignore[arg-type]
        specification = generate()
        specification["components"]["schemas"] |= schemas["$defs"]
        return specification

    api.openapi = openapi  # type: ignore[method-assign]
