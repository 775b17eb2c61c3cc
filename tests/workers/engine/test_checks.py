"""Whatever ends as a success fits its whole schema."""

import json
import random
import socket
from collections import Counter

import jsonschema
import numpy as np
import pytest

from tests.support import local
from tests.support.checking import begin, chat, parts, said, settled, write
from tests.support.continuing import claim_for, run_claims
from tests.support.diffusion import MASK, save_random
from tests.support.families import FAMILIES, each_form, pipeline_for
from tests.support.http import CALL, WEATHER, ask
from tests.support.models import EOS, byte_tokenizer
from tokenwire.errors import TokenwireError
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.diffusion.decoder import _add
from tokenwire_workers.engine import checks
from tokenwire_workers.engine.offline import offline_engine

QWEN = FAMILIES["qwen2.5"]
DIGIT = {"type": "integer", "minimum": 0, "maximum": 3}
LETTERS = {"type": "string", "pattern": "^[xy]{1,2}$"}
ENDLESS = {"type": "string", "pattern": "^(?!x)(a|aa|a(?=a))+(a|aa)+\\1$"}
VALUES = [
    {"oneOf": [DIGIT, DIGIT | {"minimum": 2, "maximum": 5}]},
    DIGIT | {"not": {"enum": [1, 2]}},
    DIGIT | {"if": {"minimum": 2}, "then": {"const": 3}, "else": {"const": 0}},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 3, "uniqueItems": True},
    {"type": "array", "items": DIGIT, "minItems": 1, "maxItems": 2, "contains": {"const": 1}},
    {"type": "string", "format": "date", "pattern": "^20[0-2][0-9]-02-2[89]$"},
    {"type": "string", "format": "time", "pattern": "^00:00:[56]0Z$"},
    {"type": "string", "enum": ["x", "y", "xy"], "pattern": "^(?!x)"},
    LETTERS | {"not": {"pattern": "x"}},
    DIGIT,
]


def holding(value, **more):
    return {"type": "object", "properties": {"v": value, **more}, "required": ["v", *more]}


def tool(schema, name="f", strict=True):
    return {"function": {"name": name, "parameters": schema, "strict": strict}}


def call(family, value, schema, **fields):
    return said(family, family.writes(calls=[("f", {"v": value})]), tools=[tool(schema)], **fields)


def wander(family, generation, begun, choose):
    """Goes on from `begun` with any tokens that its constraint allows."""
    for token in family.encode(begun):
        generation.add(SampledToken(token))
    while not generation.finished:
        banned = generation.banned_tokens()
        allowed = family.eos_ids if banned is None else np.flatnonzero(~banned)
        generation.add(SampledToken(int(choose(allowed))))
    return settled(generation)


@each_form
def test_a_reply_succeeds_exactly_if_it_validates(family):
    chance, ends = random.Random(family.file), Counter()
    begun = family.writes(calls=[("f", {"v8": 1})]).partition("v8")[0]
    for round, value in enumerate(VALUES * 3):
        schema = holding(value, w=chance.choice(VALUES))
        way = ("auto", "required", "format")[round % 3]
        try:
            if way == "format":
                schema["additionalProperties"] = False
                generation = chat(family, json_schema=schema)
            else:
                generation = chat(
                    family, tools=[tool(schema)], tool_choice=way, parallel_tool_calls=False
                )
        except TokenwireError as refusal:
            assert (way, refusal.param) == ("format", "json_schema")
            continue
        start = family.writes("{").partition("{")[0] + "{" if way == "format" else begun
        reply = wander(family, generation, start, chance.choice)
        _, text, calls = parts(reply)
        checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
        validator = jsonschema.Draft202012Validator(schema, format_checker=checker)
        is_valid = validator.is_valid(json.loads(calls[0][1] if calls else text))
        assert reply.finish in (
            ("eos_token", "stop_sequence") if is_valid else ("constraint_violation",)
        )
        ends[is_valid] += 1
    assert min(ends[True], ends[False]) >= 2


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"type": "number", "multipleOf": 0.01, "not": {"const": 1}}, 19.99, 1),
        ({"type": "string", "pattern": "^(?!x)\\p{L}+$"}, "été", "x"),
        (DIGIT | {"exclusiveMinimum": True, "not": {"enum": [2]}}, 1, 2),
        ({"type": "array", "items": [DIGIT, DIGIT], "uniqueItems": True}, [1, 2], [1, 1]),
    ],
    ids=["a leap day", "cents", "ECMA's classes", "draft 4's bound", "draft 4's items"],
)
@pytest.mark.parametrize("name", ["qwen2.5", "qwen3-coder", "gemma4"])
def test_the_check_refuses_only_what_is_wrong(name, schema, good, bad):
    assert call(FAMILIES[name], good, holding(schema)).finish == "eos_token"
    error = json.loads(call(FAMILIES[name], bad, holding(schema)).error)
    assert error["code"] == "constraint_violation"
    assert "the call to f breaks its schema" in error["message"]
    assert error["message"].endswith("$.v")


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^a$", "a", "a\n"),
        (r"^\d[\d.]$", "1.", "1٣"),
        (r"^\D\W[^\w]$", "٣éé", "٣é_"),
        (r"^[\w-.]+[\W][\D]$", "a-._^٣", "é^a"),
        (r"^\x{61}[\u{1F600}-\u{1F64F}]$", "a😀", "aa"),
        (r"^[^]*[$]\$\\d$", "\n$$\\d", "$$1"),
        (r"^[^]$]$", "a", "$"),
        (r"^(?<n>.)\k<n>$", "aa", "ab"),
    ],
)
def test_a_pattern_is_read_as_ecma_reads_it(pattern, good, bad):
    schema = holding({"type": "string", "pattern": pattern})
    assert call(QWEN, good, schema, is_steered=False).finish == "eos_token"
    assert "pattern fails" in call(QWEN, bad, schema, is_steered=False).error


def test_dependencies_hold_in_a_schema_that_names_no_draft():
    schema = holding({"type": "object", "dependencies": {"a": ["b"]}})
    assert call(QWEN, {"a": 1, "b": 2}, schema).finish == "eos_token"
    assert "dependencies fails" in call(QWEN, {"a": 1}, schema).error


@each_form
def test_what_can_be_enforced_still_is(family):
    odd = {"type": "string", "pattern": "^(?!x).$", "maxLength": 1}
    for tools, choice in [
        ([tool(holding(odd), strict=False), tool({}, "g")], "required"),
        ([tool(holding(odd))], "auto"),
        ([tool(holding(odd) | {"properties": {"v": odd, "w": {"$ref": "#/nowhere"}}})], "auto"),
    ]:
        ids = family.encode(family.writes(calls=[("f", {"v": "x"})]))
        reply = write(chat(family, tools=tools, tool_choice=choice), ids)
        assert reply.finish == ("eos_token" if choice == "required" else "constraint_violation")
        with pytest.raises(AssertionError):
            said(family, family.writes(calls=[("f", {"v": "yy"})]), tools=tools, tool_choice=choice)


def test_a_refusal_names_the_tool_and_the_property():
    schema = holding(DIGIT, wine={"$ref": "#/$defs/wine"}, z=DIGIT)
    tools = [tool(holding(DIGIT)), tool(schema | {"$defs": {"wine": {"type": "wine"}}}, "g", False)]
    with pytest.raises(TokenwireError, match=r"tools: .* the tool g, property 'wine': .*wine"):
        chat(QWEN, tools=tools, tool_choice="required")


def test_nothing_after_a_wrong_call_is_published():
    turn = QWEN.writes(calls=[("f", {"v": [1, 1]}), ("f", {"v": [1, 2]})])
    generation = chat(QWEN, tools=[tool(holding(VALUES[3]))])
    reply = write(generation, QWEN.encode(turn))
    assert (reply.finish, parts(reply)[2]) == ("constraint_violation", [("f", '{"v": [1, 1]}')])
    assert reply.ids == generation.token_ids


def test_a_call_that_is_loosely_written_and_right_passes():
    turn = '<tool_call>{"arguments":{"v":1},"name":"f"}</tool_call><|im_end|>'
    assert said(QWEN, turn, is_steered=False, tools=[tool(holding(DIGIT))]).finish == "eos_token"


def test_a_stop_string_that_cuts_the_json_is_no_success():
    reply = said(QWEN, '["a", "b"]<|im_end|>', json_schema={"type": "array"}, stop=",")
    assert "the reply is not whole JSON" in reply.error


def test_a_marker_that_a_schema_spells_stays_in_the_answer():
    family = FAMILIES["gpt-oss"]
    head, end = family.writes("@").split("@")
    spelt = [token for character in '"a<|end|>b"' for token in family.encode(character)]
    generation = chat(family, json_schema={"const": "a<|end|>b"})
    reply = write(generation, family.encode(head) + spelt + family.encode(end))
    assert (reply.text, reply.finish) == ('"a<|end|>b"', "eos_token")


@pytest.mark.parametrize(
    ("city", "finish"), [("Oslo", "eos_token"), ("Bonn", "constraint_violation")]
)
def test_a_declared_form_and_a_diffusion_model(city, finish, tmp_path):
    asked = {"messages": ask("Hi"), "tools": [{"function": WEATHER | {"strict": True}}]}
    tokenizer = byte_tokenizer()
    ids = [*tokenizer.encode(CALL.replace("Oslo", city), add_special_tokens=False), EOS]
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "[assistant]", "fields": fields}
    pipeline = pipeline_for(tokenizer)
    assert pipeline.tool_form.startswith("declared")
    assert write(begin(pipeline, claim_for(**asked), [EOS]), ids).finish == finish

    _, folder = save_random(tmp_path, "qwen3", model_type="a2d-qwen3", mask_token_id=MASK)
    generation = local.prepare(local.load(folder, threads=1), **asked)
    _add(generation, list(map(SampledToken, ids)))
    assert settled(generation).finish == finish


def test_a_reference_is_never_fetched_and_a_circle_ends():
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema"}
        for schema in (remote, {"$ref": "#/properties/v"}):
            reply = call(QWEN, 1, holding(schema), is_steered=False)
            assert "can't be checked against its schema" in reply.error
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_pattern_that_backtracks_for_ever_stalls_no_other_reply(model_folder, monkeypatch):
    monkeypatch.setattr(checks._validator._slower, "_seconds", 1.0)
    model, ends = local.load(model_folder(), threads=1), []
    value = ENDLESS | {"enum": ["a" * 60 + "!"]}
    hog = {"messages": ask("Hi"), "tools": [tool(holding(value))], "tool_choice": "required"}
    engine = offline_engine(model.decoder, lambda u: "finish" in u and ends.append(u))
    stuck = local.prepare(model, **hog, parallel_tool_calls=False)
    while not stuck.finished:
        model.decoder.step([stuck])
    engine.submit(stuck)
    engine.submit(local.prepare(model, prompt="Hi", json_schema=DIGIT))
    engine.run_until_idle()
    assert [update["finish"] for update in ends] == ["eos_token", "constraint_violation"]
    assert "takes over 1 s to check" in ends[1]["error"]


def test_a_checker_that_died_is_replaced():
    assert call(QWEN, 1, holding(DIGIT)).finish == "eos_token"
    checks._validator._process.kill()
    checks._validator._process.wait()
    assert call(QWEN, 1, holding(DIGIT)).finish == "eos_token"


def test_a_wrong_reply_cannot_be_inherited(model_folder):
    model = local.load(model_folder(), threads=1)
    asked = {"prompt": "Hi", "json_schema": {"oneOf": [{"const": 1}, {"const": 1}]}}
    (wrong,) = run_claims(model, claim_for(**asked))
    assert wrong.finish == "constraint_violation"
    with pytest.raises(TokenwireError, match=r"continue_from: .*oneOf fails"):
        model.prepare(claim_for(wrong, **asked))
