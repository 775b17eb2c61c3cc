"""The hash of a call, which tells its repeat from another call under the same id."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from tokenwire.request import Request
from tokenwire_gateway.streams.events import Turns

_ITEMS_AT_ONCE = 256


async def digest_of(requests: Sequence[Request]) -> str:
    """For one request, the SHA-256 of `json.dumps` of it, as stored records have it."""
    turns = Turns()
    digest = hashlib.sha256(b"" if len(requests) == 1 else b"%d" % len(requests))
    for request in {id(each): each for each in requests}.values():  # choices share a request
        as_sent = request.model_dump(exclude_unset=True, exclude={"id", "prompt"})
        if "prompt" in request.model_fields_set:
            as_sent["prompt"] = request.prompt  # a dump would copy a million ids
        for piece in _json_pieces(as_sent):
            digest.update(piece.encode())
            await turns.yield_if_due()
    return digest.hexdigest()


def _json_pieces(fields: dict[str, Any]) -> Iterator[str]:
    for index, (name, value) in enumerate(sorted(fields.items())):
        yield f'{", " if index else "{"}"{name}": '
        if not isinstance(value, list) or not value:
            yield json.dumps(value, sort_keys=True)
            continue
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            items = json.dumps(value[start : start + _ITEMS_AT_ONCE], sort_keys=True)[1:-1]
            yield (", " if start else "[") + items
        yield "]"
    yield "}"
