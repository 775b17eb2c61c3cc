"""A tool takes no keys that it doesn't list, unless another part of its schema lists them."""

import pytest

from tests.support.families import FAMILIES
from tests.workers.text.test_constraints import fits

X = {"type": "object", "properties": {"x": {"type": "integer"}}}
Y = {"type": "object", "properties": {"y": {"type": "integer"}}}
NEEDS_Y = Y | {"required": ["y"]}
TO_X = {"$ref": "#/definitions/x"}
BOTH = {"x": 1, "y": 2}


def taking(value, **more):
    return {"properties": {"a": value}, "required": ["a"], "definitions": {"x": X}} | more


def is_allowed(schema, value):
    family, tools = FAMILIES["qwen2.5"], [{"function": {"name": "f", "parameters": schema}}]
    turn = family.writes(calls=[("f", {"a": value})])
    return fits(family, turn, tools=tools, tool_choice="required")


@pytest.mark.parametrize(
    ("reference", "name"), [("#x", {"$anchor": "x"}), ("urn:x", {"$id": "urn:x"})]
)
def test_a_schema_that_is_reached_by_name_is_closed(reference, name):
    schema = taking({"$ref": reference}, definitions={"x": X | name})
    assert is_allowed(schema, {"x": 1})
    assert not is_allowed(schema, BOTH)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {"a": {"allOf": [X, Y]}, "b": {"$ref": "#/properties/a/allOf/0"}}}, BOTH),
        (taking({"allOf": [{"properties": {"k": TO_X}}, {"properties": {"k": NEEDS_Y}}]}), {"k": BOTH}),
        (taking({"type": "array", "items": TO_X, "allOf": [{"items": NEEDS_Y}]}), [BOTH]),
        (taking(TO_X, anyOf=[{"properties": {"a": NEEDS_Y}}]), {"y": 2, "x": 1}),
        (taking(X | {"if": {"required": ["x"]}, "then": NEEDS_Y}), BOTH),
    ],
    ids=["a part of allOf", "a nested key", "items", "beside anyOf", "a condition"],
)  # fmt: skip
def test_a_schema_that_another_adds_keys_to_stays_open(schema, value):
    assert is_allowed(schema, value)
