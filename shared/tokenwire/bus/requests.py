"""Requests as they are stored. The choices of a call share one copy, and differ in their seeds."""

import json
from typing import Any

from tokenwire import limits
from tokenwire.bus import keys
from tokenwire.bus.prefixes import hints
from tokenwire.errors import TokenwireError
from tokenwire.protocol import encode
from tokenwire.request import Request


def store(model: str, requests: dict[str, Request], is_group: bool) -> dict[str, Any]:
    """The `generations` and `shared` of create.lua, for requests by their addresses."""
    generations: list[dict[str, str]] = []
    shared: dict[str, str] = {}
    previous, size = None, 0
    for address, request in requests.items():
        unseeded = request.model_copy(update={"seed": None})
        if unseeded != previous or not is_group:
            previous = unseeded
            text = (unseeded if is_group else request).model_dump_json(
                exclude_defaults=True, exclude={"id"}
            )
            found = " ".join(hints(request, keys.tenant_of(address) + model))
            if is_group:
                shared[f"request {len(shared)}"] = text
        if (size := size + len(text)) > limits.CALL_BYTES:
            message = f"a request times its choices may have at most {limits.CALL_BYTES} bytes"
            raise TokenwireError("too_large", message)
        accepted = encode("accepted", id=keys.id_of(address), seq=0, model=model)
        stored = {"address": address, "request": text, "hints": found, "accepted": accepted}
        if is_group:
            own = json.dumps({"seed": request.seed})
            stored |= {"request": own, "shared": next(reversed(shared))}
        generations.append(stored)
    return {"generations": generations, "shared": shared}


def read(own: str, shared: str | None) -> Request:
    """Raises a `ValidationError` for a field, at any depth, that this version doesn't know."""
    request = Request.model_validate_json(shared or own, extra="forbid")
    return request.model_copy(update=json.loads(own)) if shared else request
