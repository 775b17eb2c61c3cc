import json
import math
import random
import sys
from decimal import Decimal

import pytest

from tests.support.checking import said
from tests.support.families import FAMILIES, each_form, prepare
from tests.workers.text.test_constraints import ASKED, fits
from tokenwire import TokenwireError

QWEN = FAMILIES["qwen2.5"]
SNOWFLAKE = 1234567890123456789
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
DOUBLE = {"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}


def allows(schema, number):
    return fits(QWEN, f"{number}<|im_end|>", json_schema=schema)


def tool(schema):
    parameters = {"properties": {"n": schema}, "required": ["n"]}
    return {"function": {"name": "f", "parameters": parameters, "strict": True}}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "integer", "enum": [1, SNOWFLAKE]}, f"enum: {SNOWFLAKE}"),
        ({"const": {"ids": [-SNOWFLAKE]}}, f"const: {-SNOWFLAKE}"),
        ({"const": 12345678901234567891}, "const: 12345678901234567891"),
        ({"const": 0.026010658848413606}, "const: 0.026010658848413606"),
        ({"allOf": [{"type": "integer"}, {"const": 10**20}]}, f"const: {10**20}"),
        ({"properties": {"default": {"const": SNOWFLAKE}}}, f"const: {SNOWFLAKE}"),
        ({"$ref": "#/parts/id", "parts": {"id": {"const": SNOWFLAKE}}}, f"const: {SNOWFLAKE}"),
        ({"minimum": 2**53 + 1, "maximum": 2**53 + 1}, f"minimum {2**53 + 1} and maximum"),
        ({"type": "integer", "minimum": 10**20, "maximum": 10**21}, f"minimum: {10**20}"),
        ({"multipleOf": 1 / 3}, "multipleOf: 0.333"),
        ({"multipleOf": 0.14}, "multipleOf: 0.14"),
    ],
    ids=str,
)
def test_a_number_that_cannot_be_held_is_refused_by_name(schema, named):
    for fields in ({"json_schema": schema}, {"grammar": f"start: %json {json.dumps(schema)}"}):
        with pytest.raises(TokenwireError, match=f"{named}.* held"):
            prepare(QWEN.pipeline, **ASKED, **fields)


@each_form
def test_a_tools_numbers_are_held_or_refused_in_every_form(family):
    call = family.writes(calls=[("f", {"n": 2**63 - 1})])
    assert fits(family, call, tools=[tool(INT64)], tool_choice="required")
    assert not fits(family, call.replace("807", "808"), tools=[tool(INT64)])
    tools = [tool({"type": "integer", "enum": [SNOWFLAKE]})]
    with pytest.raises(TokenwireError, match=f"tools: .*tool f, property 'n': enum: {SNOWFLAKE}"):
        prepare(family.pipeline, **ASKED, tools=tools, tool_choice="required")
    for number, finish in ((SNOWFLAKE, "eos_token"), (SNOWFLAKE + 1, "constraint_violation")):
        assert (
            said(family, family.writes(calls=[("f", {"n": number})]), tools=tools).finish == finish
        )


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INT64, [0, -SNOWFLAKE, 2**63 - 1], [2**63, -(2**63) - 1]),
        (INT64 | {"minimum": 0, "maximum": 2**64 - 1}, [SNOWFLAKE], [-1, 2**64]),
        (DOUBLE, [0, -2.5, SNOWFLAKE], ["1e999", 10**309]),
        ({"type": "number", "minimum": math.ulp(0)}, [0.5, 7], [0]),
        ({"type": "integer", "minimum": SNOWFLAKE}, [2 * SNOWFLAKE], [SNOWFLAKE - 1]),
        ({"type": "integer", "exclusiveMaximum": 2**60}, [2**59], [2**60]),
        ({"type": "integer", "minimum": 2**60, "maximum": 2**60}, [2**60], [2**60 + 1]),
        ({"minimum": 2**60, "exclusiveMinimum": True}, [2**61], [2**60]),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0, 0.0]),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, [-1.25], [-1]),
        ({"enum": [2**53, 2**60, 2**63 - 1]}, [2**53, 2**60, 2**63 - 1], [2**53 + 1]),
        ({"enum": [10**20, math.pi]}, [10**20, math.pi], [10**20 + 1]),
        ({"type": "integer", "default": SNOWFLAKE}, [SNOWFLAKE], []),
        ({"multipleOf": 0.07}, [0.07, 0.21, 7], [0.08, 1]),
    ],
    ids=str,
)
def test_numbers_at_the_edge(schema, good, bad):
    assert [number for number in good + bad if allows(schema, number)] == good


@pytest.mark.parametrize("step", ["0.01", "0.05", "0.07", "0.25", "1.1", "0.00001", "1000"])
def test_a_step_is_exact(step):
    schema = {"multipleOf": float(step)}
    assert allows(schema, 3 * Decimal(step))
    assert not allows(schema, Decimal(step) / 2)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(("keyword", "outwards"), [("minimum", -1), ("maximum", 1)])
def test_no_large_bound_lets_its_neighbour_through(kind, keyword, outwards):
    draw = random.Random(0)
    for _ in range(20):
        bound = draw.choice([-1, 1]) * draw.getrandbits(draw.randint(53, 62))
        assert not allows({"type": kind, keyword: bound}, bound + outwards)
        assert allows({"type": kind, keyword: bound}, bound - 4096 * outwards)
