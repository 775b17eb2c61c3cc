import json
import random

import jsonschema
import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.checking import said, settled
from tests.support.families import (
    CONTEXT,
    FAMILIES,
    each_family,
    each_form,
    pipeline_for,
    prepare,
    read,
    summary,
)
from tests.support.http import TOOLS, WEATHER, ask
from tests.support.models import sentencepiece_tokenizer
from tests.support.tools import fetched
from tokenwire import TokenwireError
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire.settings import DEFAULT_MODEL
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.text.forms import CALL_FORMS

SHORT = {"type": "string", "maxLength": 5}
PLACE = {
    "type": "object",
    "properties": {"at": SHORT, "near": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]}},
    "required": ["at"],
}
TRIP = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d$"},
        "day": {"type": "string", "format": "date"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "kind": {"enum": ["a", "ab", 3, None]},
        "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
    },
    "required": ["code", "stops"],
    "$defs": {"place": PLACE},
}
OSLO = ("weather", {"city": "Oslo"})
ASKED = {"messages": ask("Hi"), "reasoning_effort": "medium"}
STRICT = [{"function": WEATHER | {"strict": True}}, {"function": {"name": "time"}}]


def wander(family, prepared, seed, begun=""):
    """A reply that goes on from `begun` with any tokens that the constraint allows."""
    choose, ids, deltas = random.Random(seed).choice, family.encode(begun), []
    while ids or (banned := prepared.constraint.banned()) is not None:
        token = ids.pop(0) if ids else int(choose(np.flatnonzero(~banned)))
        deltas.append(prepared.text.add(token))
        prepared.constraint.accept(token)
        if token in family.eos_ids:
            break
    return summary([*deltas, prepared.text.tail(final=True)])


def fits(family, turn, **fields):
    prepared = prepare(family.pipeline, **ASKED | fields)
    for token in family.encode(turn):
        if not prepared.constraint.fits(token):
            return False
        prepared.text.add(token)
        prepared.constraint.accept(token)
    return True


@each_family
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_call_as_the_template_writes_it_fits_and_a_wrong_one_does_not(family, choice):
    thought = None if family.thinking == "none" else "Hm"
    calls = [OSLO] if family.one_call else [OSLO, ("time", {}), OSLO]
    prepared = prepare(family.pipeline, **ASKED, tools=STRICT, tool_choice=choice)
    reasoning, text, found = read(prepared, family.encode(family.writes("", thought, calls)))
    assert (reasoning, text) == (thought or "", "")
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls
    for wrong in ({"city": "Bonn"}, {}, {"city": "Oslo", "day": 1}):
        turn = family.writes("", thought, [*calls[:-1], ("weather", wrong)])
        assert not fits(family, turn, tools=STRICT, tool_choice=choice)


@each_form
@pytest.mark.parametrize("forced", [True, False])
def test_whatever_the_constraint_allows_fits_the_schema(family, forced):
    tools = [{"function": {"name": "trip", "parameters": TRIP, "strict": True}}]
    turn = family.writes(calls=[("trip", {"code": "AA-1"})])
    begun = turn[: turn.index("code")]
    for seed in range(12):
        choice = {"tool_choice": tools[0] if forced else "auto"}
        prepared = prepare(family.pipeline, **ASKED, tools=tools, **choice)
        _, text, calls = wander(family, prepared, seed, begun)
        assert (text, [name for name, _ in calls]) == ("", ["trip"])
        checker = jsonschema.FormatChecker()
        jsonschema.validate(json.loads(calls[0][1]), TRIP, format_checker=checker)


@each_form
def test_a_strict_tool_leaves_the_answer_and_other_tools_free(family):
    prepared = prepare(family.pipeline, **ASKED, tools=STRICT)
    for token in family.encode(family.writes('{"name": "Ann"}')):
        assert (prepared.constraint.banned(), prepared.constraint.forced()) == (None, [])
        prepared.text.add(token)
        prepared.constraint.accept(token)
    assert fits(family, family.writes(calls=[("time", {"any key": [1]})]), tools=STRICT)


@each_form
def test_a_format_begins_after_the_thinking_and_leaves_room_for_calls(family):
    thought = None if family.thinking == "none" else "Not JSON."
    schema = {"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"}
    for tools in ([], TOOLS):
        asked = ASKED | {"json_schema": schema, "tools": tools}
        ids = family.encode(family.writes('{"name": "weak"}', thought))
        said = read(prepare(family.pipeline, **asked), ids)
        assert said == (thought or "", '{"name": "weak"}', [])
        assert not fits(family, family.writes("Prose", thought), **asked)
    assert fits(family, family.writes("", thought, [OSLO]), **asked)


def test_a_constrained_reply_can_neither_end_in_its_thinking_nor_spell_its_way_out():
    family = FAMILIES["qwen3.5"]
    assert not fits(family, "Hm<|im_end|>", regex="yes")
    assert not fits(family, "<think>", regex="yes", reasoning_effort="none")
    constraint = prepare(family.pipeline, **ASKED, regex="yes").constraint
    for token in family.encode("</think"):
        constraint.accept(token)
    assert not constraint.fits(*family.encode(">"))


@pytest.mark.parametrize("several", [True, False])
@pytest.mark.parametrize("city", ["Oslo", "Bonn"])
def test_a_strict_call_that_came_whole_and_wrong_is_a_violation(city, several):
    family = FAMILIES["llama3.1"]
    request = Request(**ASKED, tools=STRICT, parallel_tool_calls=several)
    claim = Claim(":id", "fence", 0, request, None, [], 0)
    prompt_ids, text, constraint = family.pipeline.prepare(claim)
    generation = Generation(claim, prompt_ids, text, family.eos_ids, CONTEXT, constraint)
    for token in family.encode(json.dumps({"parameters": {"city": city}, "name": "weather"})):
        assert generation.fits(token)
        generation.add(SampledToken(token))
    settled(generation)
    sound = None if several else "stop_sequence"
    assert generation.finish_reason == (sound if city == "Oslo" else "constraint_violation")


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(fetched(DEFAULT_MODEL))


@pytest.mark.parametrize("form", CALL_FORMS, ids=lambda form: form.name)
def test_a_real_vocabularys_tokens_may_span_the_edges_of_a_strict_call(form, tokenizer):
    pipeline = pipeline_for(tokenizer, eos_ids=[tokenizer.eos_token_id], reply_format=form.name)
    calls = [OSLO] if form.between is None else [OSLO, ("time", {}), OSLO]
    for choice in ("auto", "required"):
        prepared = prepare(pipeline, **ASKED, tools=STRICT, tool_choice=choice)
        _, text, found = read(prepared, tokenizer.encode(form.write(calls) + tokenizer.eos_token))
        assert (text, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


def test_constants_may_be_written_as_the_template_writes_them():
    family, arguments = FAMILIES["qwen3.5"], {"a": True, "b": None, "c": False}
    kinds = {"a": {"type": "boolean"}, "b": {"type": ["integer", "null"]}, "c": {"const": False}}
    tools = [{"function": {"name": "f", "parameters": {"properties": kinds}, "strict": True}}]
    turn = family.writes("", "Hm", [("f", arguments)])
    assert "\nTrue\n" in turn
    said = read(prepare(family.pipeline, **ASKED, tools=tools), family.encode(turn))
    assert said == ("Hm", "", [("f", json.dumps(arguments))])
    assert not fits(family, turn.replace("False", "True"), tools=tools)


def test_the_leading_space_that_a_grammar_asks_for_survives_sentencepiece():
    tokenizer = sentencepiece_tokenizer()
    pipeline = pipeline_for(tokenizer, eos_ids=[tokenizer.eos_token_id])
    ids = tokenizer.convert_tokens_to_ids(["▁Good", "▁morning"])
    assert read(prepare(pipeline, **ASKED), ids)[1] == "Good morning"
    assert read(prepare(pipeline, **ASKED, regex=" Good morning"), ids)[1] == " Good morning"


def test_the_first_constrained_request_does_not_build_the_grammars_tokenizer(monkeypatch):
    family = FAMILIES["qwen2.5"]
    pipeline = pipeline_for(family.tokenizer)
    monkeypatch.delattr("llguidance.hf.from_tokenizer")
    assert prepare(pipeline, prompt="Hi", regex="a").constraint.fits(*family.encode("a"))


def test_forced_tokens():
    family = FAMILIES["qwen2.5"]
    constraint = prepare(family.pipeline, prompt="Hi", regex="ab[cd]").constraint
    assert constraint.forced() == family.encode("ab")


def test_a_schema_that_bare_values_cannot_follow_is_forced_as_json():
    family = FAMILIES["qwen3-coder"]
    schema = {"allOf": [WEATHER["parameters"], {"required": ["city"]}]}
    tool = {"function": {"name": "weather", "parameters": schema}}
    prepared = prepare(family.pipeline, **ASKED, tools=[tool], tool_choice=tool)
    ((_, arguments),) = wander(family, prepared, 0)[2]
    jsonschema.validate(json.loads(arguments), schema)


def test_alternatives_that_multiply_are_given_up_on():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    schema = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels | {"40": SHORT}}
    tools = [{"function": {"name": "deep", "parameters": schema, "strict": True}}]
    family, call = FAMILIES["qwen3-coder"], ("deep", {"a": "12"})
    prepared = prepare(family.pipeline, **ASKED, tools=tools)
    assert not fits(family, family.writes(calls=[("deep", {"b": "12"})]), tools=tools)
    assert read(prepared, family.encode(family.writes(calls=[call])))[2] == [
        ("deep", '{"a": "12"}')
    ]


def test_a_strict_tool_that_cannot_be_compiled_is_checked_and_spoils_no_other():
    family = FAMILIES["qwen2.5"]
    odd = {"name": "odd", "strict": True, "parameters": {"not": {"required": ["a"]}}}
    tools = [*STRICT, {"function": odd}]
    assert fits(family, family.writes(calls=[("odd", {"a": 1})]), tools=tools)
    reply = said(family, family.writes(calls=[("odd", {"a": 1})]), tools=tools)
    assert "the call to odd breaks its schema: not fails at $" in reply.error
    assert not fits(family, family.writes(calls=[("weather", {})]), tools=tools)


@pytest.mark.parametrize(
    "idle",
    [
        {"propertyNames": {"type": "string"}},
        {"additionalProperties": {"type": "string", "format": "uri-reference"}},
        {"additionalProperties": {"uniqueItems": False, "minContains": 1}},
        {"additionalProperties": {"type": "string", "uniqueItems": True}},
        {"dependentRequired": {}, "unevaluatedProperties": True, "not": False},
        {"if": {"required": ["a"]}},
        {"then": {"required": ["a"]}},
    ],
    ids=str,
)
def test_a_keyword_that_restricts_nothing_is_accepted(idle):
    schema = {"type": "object", "properties": {"format": {"const": {"format": "x"}}}} | idle
    assert fits(FAMILIES["qwen2.5"], '{"format": {"format": "x"}, "b": "c"}', json_schema=schema)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"json_schema": {"type": "string", "pattern": "^(?!a).*$"}}, "look-ahead"),
        ({"regex": "(?=a)b"}, "look-ahead"),
        ({"json_schema": {"propertyNames": {"maxLength": 2}}}, "propertyNames"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    ],
)
def test_one_that_does_restrict_is_refused_with_the_reason(fields, reason):
    with pytest.raises(TokenwireError, match=f"can't be compiled: .*{reason}"):
        prepare(FAMILIES["qwen3"].pipeline, **ASKED, **fields)


@each_form
def test_five_hundred_optional_properties(family):
    schema = {"type": "object", "properties": {f"p{n:03}": SHORT for n in range(500)}}
    chosen = {"p003": "a", "p499": "b"}
    assert fits(family, family.writes(json.dumps(chosen)), json_schema=schema)
    tools = [{"function": {"name": "many", "parameters": schema}}]
    roomy = pipeline_for(family.tokenizer, context=2**17, eos_ids=family.eos_ids)
    prepared = prepare(roomy, **ASKED, tools=tools, tool_choice="required")
    ids = family.encode(family.writes(calls=[("many", chosen)]))
    assert read(prepared, ids) == ("", "", [("many", json.dumps(chosen))])
