"""Turns a client's JSON into a checked model, or into an error that names the field."""

import difflib
import json
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tokenwire import limits
from tokenwire.errors import invalid

Model = TypeVar("Model", bound=BaseModel)
FROM_A_CALLER = "caller"  # the context of a validation, as opposed to that of what was stored

# What is in these fields is never repeated in an error, which clients tend to log.
_PRIVATE_FIELDS = {"prompt", "messages", "content", "input", "instructions", "token", "arguments"}
_PRIVATE_FIELDS |= {"documents", "query"}
# JavaScript's `slice` leaves half an emoji in a text, which would then come back with every turn.
_MENDED_FIELDS = {"messages", "input", "instructions", "system", "tools", "arguments"}
_JSON_TYPES = {dict: "an object", list: "an array", str: "a string", type(None): "null"}
_TOO_DEEP = f"JSON may be nested at most {limits.JSON_DEPTH} levels deep"


def parse_object(text: str | bytes) -> dict[str, Any]:
    # Parsing holds up every stream of the gateway, and this is what makes it slow.
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    marks = raw.count(b",") + 2 * (raw.count(b"[") + raw.count(b"{"))
    if marks > (most := limits.JSON_PUNCTUATION):
        raise invalid(f"JSON may have at most {most} commas and brackets, got {marks}")
    try:
        value = json.loads(text)
    except RecursionError:
        raise invalid(_TOO_DEEP) from None
    except ValueError as error:
        raise invalid(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid(f"expected a JSON object, got {_kind(value)}")
    return value


def validate(model: type[Model], fields: dict[str, Any]) -> Model:
    """Check `fields` against `model`. A null field counts as absent."""
    room = limits.JSON_VALUES
    checked: dict[str, Any] = {}
    for name, value in fields.items():
        member = {_as_text(name, "a field name"): value}
        room = _check_tree(member, name[:100], 1, room)
        checked |= member
    try:
        return model.model_validate(without_nulls(checked), context=FROM_A_CALLER)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        path = ".".join(map(str, first["loc"]))[:100]
        raise invalid(_describe(first, path, model.model_fields), path or None) from None


def without_nulls(value: Any) -> Any:
    if not isinstance(value, dict) or None not in value.values():
        return value
    return {name: member for name, member in value.items() if member is not None}


def _check_tree(tree: Any, field: str, depth: int, room: int) -> int:
    """`room` is how many more values the request may hold. Returns what is left of it."""
    if (room := room - len(tree)) < 0:
        message = f"{field}: JSON may hold at most {limits.JSON_VALUES} values besides token ids"
        raise invalid(message, field)
    if isinstance(tree, dict) and _as_text(names := "".join(tree), field) != names:
        for name in list(tree):
            tree[_as_text(name, field)] = tree.pop(name)
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, str):
            tree[key] = _as_text(value, field)
        elif isinstance(value, (dict, list)):
            if depth >= limits.JSON_DEPTH:
                raise invalid(f"{field}: {_TOO_DEEP}", field)
            # A long run of integers is token ids, which only a prompt has.
            if field != "prompt" or set(map(type, value)) != {int}:
                room = _check_tree(value, field, depth + 1, room)
    return room


def _as_text(text: str, field: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        if field not in _MENDED_FIELDS:
            raise invalid(f"{field}: holds a lone surrogate, which is not text", field) from None
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def _describe(error: ErrorDetails, path: str, known: Iterable[str]) -> str:
    if error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(path, known, n=1)
        return f"{path}: unknown option" + (f"; did you mean {close[0]}?" if close else "")
    if error["type"] == "missing":
        return f"{path}: required"
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
        return f"{path}: {reason}" if path else reason
    value, place = error["input"], error["loc"]
    private = not _PRIVATE_FIELDS.isdisjoint(place) and place[-1] not in ("role", "type")
    if isinstance(value, dict | list) or (private and isinstance(value, str)):
        given = _kind(value)
    else:
        given = json.dumps(value, default=str)[:80]
    return f"{path}: {error['msg'][0].lower()}{error['msg'][1:]}, got {given}"


def _kind(value: object) -> str:
    return _JSON_TYPES.get(type(value)) or json.dumps(value)[:80]
