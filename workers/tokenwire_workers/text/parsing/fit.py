"""Whether a value fits a schema, which is all that tells the string `5` from the number."""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from tokenwire_workers.text.schemas import (
    Json,
    allowed_values,
    listed,
    members,
    required,
    resolve,
    type_of,
)

_NUMBER_LIMITS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not (step and Fraction(str(value)) % Fraction(str(step))),
}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
_LISTS = ("type", "enum", "required", "prefixItems", "allOf", "anyOf", "oneOf")
_MOST_STEPS = 100_000  # a long value times a long schema would hold up other streams


class Fit:
    """Checks types, enums, bounds and members, but no pattern, which could take for ever."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._steps = 0
        # References may go in a circle, or reach one schema by very many ways.
        self._known: dict[tuple[int, int], bool] = {}

    def holds(self, value: Any, schema: Any) -> bool:
        """False too if there is too much to check."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            return False
        if not isinstance(schema, dict):
            return schema is not False
        key = id(value), id(schema)
        if key not in self._known:
            self._known[key] = False
            self._steps += sum(len(listed(schema.get(each, []))) for each in _LISTS)
            self._known[key] = (
                _is_of_kind(value, schema)
                and _is_in_bounds(value, schema)
                and self._members_hold(value, schema)
                and self._parts_hold(value, schema)
            )
        return self._known[key]

    def _members_hold(self, value: Any, schema: Json) -> bool:
        if isinstance(value, list):
            first = dict(enumerate(listed(schema.get("prefixItems", []))))
            others = schema.get("items")
            return all(self.holds(item, first.get(at, others)) for at, item in enumerate(value))
        if not isinstance(value, dict):
            return True
        properties = members(schema, "properties")
        others = "patternProperties" in schema or schema.get("additionalProperties")
        return all(key in value for key in required(schema)) and all(
            self.holds(member, properties.get(key, others)) for key, member in value.items()
        )

    def _parts_hold(self, value: Any, schema: Json) -> bool:
        parts = [resolve(schema.get("$ref"), self._root), *listed(schema.get("allOf"))]
        return all(self.holds(value, part) for part in parts) and all(
            any(self.holds(value, option) for option in listed(schema.get(keyword)))
            for keyword in ("anyOf", "oneOf")
        )


def _is_of_kind(value: Any, schema: Json) -> bool:
    kind = type_of(value)
    types = listed(schema.get("type", kind))
    values = allowed_values(schema)
    return (kind in types or (kind == "integer" and "number" in types)) and (
        values is None
        or any(each == value and isinstance(each, bool) == (kind == "boolean") for each in values)
    )


def _is_in_bounds(value: Any, schema: Json) -> bool:
    limits = _NUMBER_LIMITS
    if size := _SIZES.get(type_of(value)):
        value, limits = len(value), {f"min{size}": operator.ge, f"max{size}": operator.le}
    return not _is_number(value) or all(
        is_within(value, schema[keyword])
        for keyword, is_within in limits.items()
        if _is_number(schema.get(keyword))
    )


def _is_number(value: Any) -> bool:
    return type_of(value) in ("integer", "number")
