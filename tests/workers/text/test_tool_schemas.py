"""A tool's schema reaches the model whole, and a call's arguments come back as it has them."""

import json
from typing import Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.support.families import FAMILIES, each_family, each_form, prepare, read, summary
from tests.support.http import ask
from tokenwire_workers.text.constraints.normalising import closed
from tokenwire_workers.text.format_choice import named
from tokenwire_workers.text.forms import FIRST_RELEASE
from tokenwire_workers.text.parsing.form_parser import FormParser
from tokenwire_workers.text.prompting.template import ChatTemplate

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
AS_TEXT = "Its arguments, as a JSON schema"


def taking(**properties):
    return {"type": "object", "properties": properties}


def tool(parameters, name="f", **fields):
    return {"function": {"name": name, "parameters": parameters, **fields}}


def forced(family, parameters, arguments):
    """The arguments that come back when a model that must call writes these."""
    asked = {"tools": [tool(parameters, strict=True)], "tool_choice": "required"}
    prepared = prepare(family.pipeline, messages=ask("Hi"), reasoning_effort="low", **asked)
    ((_, found),) = read(prepared, family.encode(family.writes(calls=[("f", arguments)])))[2]
    return json.loads(found)


def parsed(form, parameters, arguments):
    """The same with no constraint, whole and a character at a time."""
    format, found = named(form, FIRST_RELEASE), set()
    text = format.calls.write([("f", arguments)])
    for pieces in ([text], text):
        parser = FormParser(format, {"f": parameters})
        deltas = [*map(parser.add, pieces), parser.ending_with("", final=True)]
        found.add(summary(delta.fields() for delta in deltas)[2][0][1])
    (only,) = found
    return json.loads(only)


class Address(BaseModel):
    zipcode: str


class Shipment(BaseModel):
    to: Address
    speed: Literal["express", "ground"] | None = None


MUST_SHOW = [
    (Shipment.model_json_schema(), ["zipcode", "express"]),
    (taking(a=INTEGER | {"enum": [4711, 4712]}), ["4711"]),
    (taking(a=STRING | {"const": "fixed"}), ["fixed"]),
    (taking(a={"type": "array", "items": STRING | {"enum": ["red"]}}), ["red"]),
    (taking(a=taking(b=STRING | {"description": "In metres"})), ["In metres"]),
    (taking(a={"anyOf": [{"type": "boolean"}, {"type": "null"}]}), ["boolean"]),
    (taking(a={"$ref": "#/$defs/b"}) | {"$defs": {"b": {"type": "boolean"}}}, ["boolean"]),
]


@each_family
def test_the_model_is_shown_all_that_it_needs_of_a_schema(family):
    for schema, words in MUST_SHOW:
        prompt = family.prompt(ask("Hi"), tools=[tool(schema)])
        assert [word for word in words if word not in prompt] == []
        assert AS_TEXT not in prompt or family.calls in ("gemma", "harmony")


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_only_a_tool_that_would_lose_something_is_described(name):
    plain = taking(city=STRING | {"description": 'A "city"', "enum": ["Tromsø"]}, days=INTEGER)
    tools = [tool(plain | {"description": "Weather"}, description="Weather")]
    # Its values are in the prompt by chance.
    tools.append(tool(taking(rooms={"anyOf": [{"enum": ["city", "days"]}]}), "g"))
    prompt = FAMILIES[name].prompt(ask("Hi"), tools=tools)
    assert prompt.count(AS_TEXT) == 1
    assert (prompt.count("Tromsø"), prompt.count("rooms")) == (1, 2)


def test_a_malformed_schema_that_breaks_the_template_is_described():
    assert AS_TEXT in FAMILIES["gemma4"].prompt(ask("Hi"), tools=[tool({"properties": 3})])


def test_any_number_of_tools_costs_one_more_rendering(monkeypatch):
    family, rendered, render = FAMILIES["gpt-oss"], [], ChatTemplate.render
    family.prompt(ask("Hi"))
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *given, **more: rendered.append(1) or render(*given, **more)
    )
    tools = [tool(taking(a={"enum": [n]}), f"f{n}") for n in range(30)]
    assert family.prompt(ask("Hi"), tools=tools).count(AS_TEXT) == 30
    assert len(rendered) == 2


def string_or(schema):
    return {"anyOf": [STRING, schema]}


BARE_VALUES = [
    ({"enum": ["1", 2]}, ["1", 2]),
    ({"enum": ["true", 1]}, ["true", 1]),
    ({"type": ["string", "null"], "enum": ["None", "null"]}, ["None", "null"]),
    (string_or(INTEGER | {"minimum": 100}), ["5", 100]),
    (string_or({"type": "number", "exclusiveMaximum": 1, "multipleOf": 0.1}), ["1", "0.25", 0.3]),
    (string_or({"const": True}), ["false", True]),
    (string_or({"type": "array", "items": INTEGER, "minItems": 1}), ["[]", '["a"]', [1]]),
    (string_or(taking(b=INTEGER) | {"required": ["b"]}), ["{}", '{"b": null}', {"b": 1}]),
    ({"minimum": 100}, ["5", 100]),
]


@pytest.mark.parametrize("name", ["qwen3-coder", "glm4.5"])
def test_a_bare_value_gets_a_type_that_fits_its_schema(name):
    for schema, values in BARE_VALUES:
        arguments = {f"a{n}": value for n, value in enumerate(values)}
        found = forced(FAMILIES[name], taking(**dict.fromkeys(arguments, schema)), arguments)
        assert json.dumps(found) == json.dumps(arguments)
    arguments = {"n": 1, "PORT": "8080", "DEBUG": "true"}
    schema = taking(n=INTEGER) | {"additionalProperties": STRING}
    assert forced(FAMILIES[name], schema, arguments) == arguments
    assert parsed("glm", {"patternProperties": {"^P": STRING}}, {"P": "1"}) == {"P": "1"}


def test_references_that_multiply_or_go_in_a_circle_are_followed_once():
    defs = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"} for _ in "ab"]} for n in range(40)}
    defs["d40"] = {"anyOf": [{"$ref": "#/$defs/d0"}, STRING, INTEGER | {"minimum": 9}]}
    assert parsed("glm", taking(a={"$ref": "#/$defs/d0"}) | {"$defs": defs}, {"a": "5"}) == {"a": "5"}  # fmt: skip


def test_a_value_with_too_much_to_check_is_the_string_that_surely_fits():
    schema = taking(a=string_or({"type": "array", "items": {"enum": list(range(1000))}}))
    assert parsed("glm", schema, {"a": [1, 2]}) == {"a": [1, 2]}
    assert parsed("glm", schema, {"a": list(range(200))}) == {"a": str(list(range(200)))}


def test_a_key_with_a_colon_on_gemma():
    arguments = {"dc:title": "x", "xml:n": 1}
    schema = taking(**{"dc:title": STRING, "xml:n": INTEGER})
    assert forced(FAMILIES["gemma4"], schema, arguments) == arguments
    keys = ["http://a", "http://a:80/b", "::1", "12:30", "/users/{id}", "a<b", "a,b", "[0]", "a:", ""]  # fmt: skip
    for value in ("x", -1.5, None, [True], {"a:b": {}}):
        arguments = {"map": dict.fromkeys(keys, value)}
        assert parsed("gemma", {}, arguments) == arguments


@given(key=st.text(' "<>[]{},:a1', max_size=6), value=st.sampled_from(["x", 1, [], {}]))
def test_any_key_that_the_schema_lists_is_read_on_gemma(key, value):
    arguments = {"b": {key: value, "c": 2}}
    assert parsed("gemma", taking(b=taking(**{key: {}})), arguments) == arguments


@each_form
def test_a_required_key_need_not_be_listed(family):
    arguments = {"a": "x", "b": 1}
    assert forced(family, taking(a=STRING) | {"required": ["a", "b"]}, arguments) == arguments


A = {"$ref": "#/$defs/a"}


@pytest.mark.parametrize(
    ("schema", "stays_open"),
    [
        (taking(a=STRING) | {"required": ["b"]}, False),
        ({"anyOf": [taking(a=STRING)], "required": ["b"]}, True),
        ({"anyOf": [taking(a=STRING, b=INTEGER)], "required": ["b"]}, False),
        (taking(a=STRING) | {"minProperties": 2}, True),
        (A | {"required": ["b"]}, True),
        ({"allOf": [A, taking(b=INTEGER)]}, True),
    ],
)
def test_closing_a_schema_bars_no_key_that_it_asks_for(schema, stays_open):
    root = closed(taking(x=schema) | {"$defs": {"a": taking(a=STRING)}})
    fits = jsonschema.Draft202012Validator(root).is_valid
    assert fits({"x": {"a": "x", "b": 1}})
    assert fits({"x": {"a": "x", "b": 1, "c": 2}}) == stays_open
