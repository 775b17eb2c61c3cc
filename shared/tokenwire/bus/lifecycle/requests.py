"""Requests as they are stored. The choices of a call share one copy, and differ in their seeds."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from tokenwire import limits
from tokenwire.bus import keys
from tokenwire.bus.placement.prefixes import hints
from tokenwire.errors import TokenwireError
from tokenwire.request import Request

_CUTS = 128  # how many of a conversation's last messages may be new, for the rest to be shared


@dataclass
class Stored:
    """A call as create.lua takes it. Whatever may be long is a text, which Lua need not decode."""

    body: dict[str, Any]
    texts: list[bytes] = field(default_factory=list)
    cuts: list[tuple[str, int]] = field(default_factory=list)  # see lib/conversations.lua

    def add(self, text: bytes) -> int:
        self.texts.append(text)
        return len(self.texts) - 1


def store(
    model: str, requests: dict[str, Request], fields: dict[str, str], conversation: int
) -> Stored:
    """`requests` are by address. A lone one's last `conversation` messages may be shared."""
    stored = Stored({"generations": [], "shared": {}})
    shared, is_group = stored.body["shared"], len(requests) > 1
    texts = {name: stored.add(value.encode()) for name, value in fields.items()}
    previous, total = None, 0
    for address, request in requests.items():
        unseeded = request.model_copy(update={"seed": None})
        if unseeded != previous:
            previous = unseeded
            found = " ".join(hints(request, keys.tenant_of(address) + model))
            if is_group:
                shared[f"request {len(shared)}"] = stored.add(text := _dump(unseeded))
                size = len(text)
            else:
                own, size = _store_alone(stored, request, conversation)
                texts |= own
        if (total := total + size) > limits.CALL_BYTES:
            message = f"a request times its choices may have at most {limits.CALL_BYTES} bytes"
            raise TokenwireError("too_large", message)
        short = ["hints", found, "request_bytes", size, "seed", str(request.seed)]
        if is_group:
            seed = json.dumps({"seed": request.seed})
            short += ["request", seed, "shared", next(reversed(shared))]
        stored.body["generations"].append({"address": address, "fields": short, "texts": texts})
    return stored


def _store_alone(stored: Stored, request: Request, conversation: int) -> tuple[dict[str, int], int]:
    """The record's fields that are texts, and the size of the whole request."""
    if not (conversation and request.messages):
        return {"request": stored.add(text := _dump(request))}, len(text)
    messages = [to_json(each.model_dump(exclude_defaults=True)) for each in request.messages]
    before, own = messages[:-conversation], messages[-conversation:]
    head = b'%b,"messages":[%b]}' % (_dump(request, "messages")[:-1], b",".join(before))
    chain, length = hashlib.sha256(), -1
    for message in own:
        chain.update(message)
        length += 1 + len(message)
        stored.cuts.append((chain.hexdigest()[:32], length))
    stored.cuts = stored.cuts[::-1][:_CUTS]
    stored.body["conversation"] = stored.add(b",".join(own))
    return {"head": stored.add(head)}, len(head) + length


def _dump(request: Request, *left_out: str) -> bytes:
    return request.model_dump_json(exclude_defaults=True, exclude={"id", *left_out}).encode()


def read(own: str, shared: str | None) -> Request:
    """Raises a `ValidationError` for a field, at any depth, that this version doesn't know."""
    request = Request.model_validate_json(shared or own, extra="forbid")
    return request.model_copy(update=json.loads(own)) if shared else request
