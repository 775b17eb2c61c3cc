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
_described: list[type[BaseModel]] = []


async def read_body(request: Request, model: type[Model]) -> Model:
    announced, body = int(request.headers.get("content-length", 0)), bytearray()
    try:
        if announced <= limits.MESSAGE_BYTES:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.MESSAGE_BYTES:
                    break
    except ClientDisconnect:
        raise invalid("the body was cut short") from None
    if (size := max(announced, len(body))) > limits.MESSAGE_BYTES:
        message = f"a body may have at most {limits.MESSAGE_BYTES} bytes, got {size}"
        raise TokenwireError("too_large", message)
    return validate(model, parse_object(bytes(body)))


def schema_reference(model: type[BaseModel]) -> dict[str, str]:
    _described.append(model)
    return {"$ref": _SCHEMAS + model.__name__}


def takes(model: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    content = {"application/json": {"schema": schema_reference(model)}}
    return {"requestBody": {"required": True, "content": content}}


def document(api: FastAPI) -> None:
    generate = api.openapi

    def openapi() -> dict[str, Any]:
        models = [(model, "validation") for model in _described]
        _, schemas = models_json_schema(models, ref_template=_SCHEMAS + "{model}")  # type: ignore[arg-type]
        specification = generate()
        specification["components"]["schemas"] |= schemas["$defs"]
        return specification

    api.openapi = openapi  # type: ignore[method-assign]
