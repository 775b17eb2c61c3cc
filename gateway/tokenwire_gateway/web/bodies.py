"""Reads and writes bodies within the limits, and tells OpenAPI what they are.

FastAPI's own reading has no limit, and its errors repeat the input, prompt and all.
"""

import asyncio
import math
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from tokenwire import limits
from tokenwire.errors import invalid
from tokenwire.validation import Model, parse_object, validate
from tokenwire_gateway.streams.events import Turns
from tokenwire_gateway.streams.fairness import place_for, take_turn
from tokenwire_gateway.web.sizes import check_size, too_large

_LARGE_BYTES = 256 * 2**10  # the server itself holds about as much for a connection
_LEAST_BYTES_PER_SECOND = 64 * 2**10  # of a body that holds one of its key's places
_SCHEMAS = "#/components/schemas/"
_referenced: list[type[BaseModel]] = []


async def read_body(request: Request, model: type[Model]) -> Model:
    return await validate_body(model, await read_fields(request))


async def read_fields(request: Request, optional: bool = False) -> dict[str, Any]:
    """The body's JSON object. An `optional` body that is none has no fields."""
    body = await _read_bytes(request)
    if optional and not body.lstrip().startswith(b"{"):
        return {}
    await take_turn()
    fields: dict[str, Any] = {}
    try:
        fields = parse_object(body)
    finally:  # its size is the first thing wrong with it
        check_size(fields, len(body))
    return fields


async def validate_body(model: type[Model], fields: dict[str, Any]) -> Model:
    await take_turn()
    body = validate(model, fields)
    await take_turn()  # for what its route makes of it
    return body


async def _read_bytes(request: Request) -> bytes:
    if (encoding := request.headers.get("content-encoding", "").lower()) not in ("", "identity"):
        message = f"Content-Encoding: {encoding[:40]} is not supported; send the body uncompressed"
        raise invalid(message)
    content_length = int(request.headers.get("content-length", 0))
    body, chunks = bytearray(), request.stream()
    patience = request.app.state.generations.settings.send_timeout
    deadline = math.inf
    try:
        while max(content_length, len(body)) <= limits.REQUEST_BYTES:
            async with asyncio.timeout(min(patience, deadline - time.monotonic())):
                if not (chunk := await anext(chunks)):
                    break
            if len(body) <= _LARGE_BYTES < len(body) + len(chunk):
                await request.state.held.enter_async_context(place_for("body"))
                deadline = time.monotonic() + patience
            deadline += len(chunk) / _LEAST_BYTES_PER_SECOND
            body += chunk
    except TimeoutError:
        slow = f"came at under {_LEAST_BYTES_PER_SECOND} bytes a second"
        raise invalid(f"the body stopped arriving for {patience:g} s, or {slow}") from None
    except ClientDisconnect:
        raise invalid("the body was cut short") from None
    if (size := max(content_length, len(body))) > limits.REQUEST_BYTES:
        raise too_large(size)
    return bytes(body)


async def json_response(body: dict[str, Any]) -> Response:
    """Encodes the items of the body's lists one by one: each may be a whole reply."""
    turns, members = Turns(), []
    for name, value in body.items():
        if isinstance(value, list):
            items = []
            for item in value:
                items.append(to_json(item))
                await turns.yield_if_due()
            members.append(b"%b:[%b]" % (to_json(name), b",".join(items)))
        else:
            members.append(b"%b:%b" % (to_json(name), to_json(value)))
    return Response(b"{%b}" % b",".join(members), media_type="application/json")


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
