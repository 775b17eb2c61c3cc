"""A template's own rendering of an assistant's turn is the right answer for the parser."""

import json

import pytest

from tests.support.families import (
    FAMILIES,
    each_family,
    each_form,
    pipeline_for,
    prepare,
    read,
    summary,
    trl_family,
)
from tests.support.http import ask
from tests.support.models import byte_tokenizer
from tokenwire.errors import SetupError
from tokenwire_workers.text.format_choice import named
from tokenwire_workers.text.forms import CALL_FORMS, FIRST_RELEASE
from tokenwire_workers.text.parsing.form_parser import FormParser

TYPES = {"city": "string", "code": "string", "days": "integer", "exact": "boolean"}
TYPES |= {"filter": "object", "note": ["string", "null"], "tags": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [
    {"function": {"name": "get.weather", "parameters": SCHEMA}},
    {"function": {"name": "time"}},
]
OSLO = ("get.weather", {"city": "Oslo"})
NESTED = {
    "city": ' Tromsø 日本 🙂 "a" \\n <b>{x}</b>,\n  second line\n',
    "code": "007",
    "days": 3,
    "exact": True,
    "filter": {"at": [1.5, None, {"é": "}]"}], "none": {}},
    "note": None,
    "tags": ["a,b", "true"],
}
TURNS = {
    "a call": ("", None, [OSLO]),
    "two calls": ("", None, [("time", {}), ("get.weather", {"code": "12", "note": "nullable"})]),
    "nested": ("", None, [("get.weather", NESTED)]),
    "an answer": ('{"name": "Ann"} is < 3 [sic]', None, []),
    "a thought and an answer": ("Yes.\n\nIt is.", "Hm, is 1 < 2?\nSure.", []),
    "a thought and a call": ("", "I need the weather.", [OSLO]),
}
ASKED = {"messages": ask("Hi"), "tools": TOOLS, "reasoning_effort": "medium"}


def turns_of(family):
    for content, thought, calls in TURNS.values():
        if (thought and family.thinking == "none") or (len(calls) > 1 and family.one_call):
            continue
        yield family.writes(content, thought, calls), (thought or "", content, calls)


def loaded(said):
    reasoning, text, calls = said
    return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls]


@each_family
def test_the_format_is_found_from_the_template(family):
    pipeline = family.pipeline
    assert (pipeline.tool_form, pipeline.thinking_form) == (family.calls, family.thinking)


@each_family
def test_what_the_template_writes_is_read_back_token_by_token(family):
    for turn, expected in turns_of(family):
        assert loaded(read(prepare(family.pipeline, **ASKED), family.encode(turn))) == expected


@each_family
def test_what_the_template_writes_is_read_back_at_every_split(family):
    format = named(f"{family.calls.split()[0]},{family.thinking}", FIRST_RELEASE)
    is_open = family.prompt(**ASKED).rstrip().endswith("<think>")
    opening = "in thought" if is_open else "may think"
    for turn, expected in turns_of(family):
        text = turn.removesuffix(family.ends[0])
        for pieces in [text, *((text[:at], text[at:]) for at in range(len(text)))]:
            parser = FormParser(format, {"get.weather": SCHEMA, "time": {}}, opening)
            deltas = [*map(parser.add, pieces), parser.ending_with("", final=True)]
            assert loaded(summary(delta.fields() for delta in deltas)) == expected


@each_form
def test_a_string_argument_streams(family):
    turn = family.writes(calls=[("get.weather", {"note": "Once upon a time"})])
    text = prepare(family.pipeline, **ASKED).text
    so_far = summary(map(text.add, family.encode(turn.partition(" a time")[0])))
    assert so_far == ("", "", [("get.weather", '{"note": "Once upon')])


@pytest.mark.parametrize(
    ("family", "turn", "expected"),
    [
        ("llama3.1", '<|python_tag|>{"name": "time", "parameters": {}}', ("", "", [("time", {})])),
        ("llama3.1", '{"type": "function", "name": "time", "parameters": {}}; {"name": "time"}', ("", "", [("time", {})] * 2)),
        ("llama3.1", '{"parameters": {"city": "Oslo"}, "name": "get.weather"}', ("", "", [OSLO])),
        ("llama3.1", '{"type": "cat"} purrs', ("", '{"type": "cat"} purrs', [])),
        ("llama3.1", '{"name": "time", "age": 3}', ("", '{"name": "time", "age": 3}', [])),
        ("llama3.1", '{"name": "time", "type": "magazine"}', ("", '{"name": "time", "type": "magazine"}', [])),
        ("qwen3-coder", "<tool_call>\n<function=get.weather>\n<parameter=city>\nOslo\n</function>\n</tool_call>\n", ("", "", [OSLO])),
        ("qwen3-coder", "<tool_call>\n<function=get.weather>\n<parameter=days>\n3\n</function>\n</tool_call>", ("", "", [("get.weather", {"days": 3})])),
        ("glm4.7", "</think><tool_call>get.weather<arg_key>city</arg_key><arg_value>Oslo</tool_call>", ("", "", [OSLO])),
        ("glm4.7", "</think><tool_call>get.weather<arg_key>city</arg_key><arg_value></tool_call></arg_value></tool_call>", ("", "", [("get.weather", {"city": "</tool_call>"})])),
        ("gemma4", "<|tool_call>call:get.weather{city:http://a,days:3}<tool_call|>", ("", "", [("get.weather", {"city": "http://a", "days": 3})])),
        ("mistral-nemo", '[TOOL_CALLS] [{"arguments": {}, "name": "time"}, {"name": "time", "arguments": {}}]', ("", "", [("time", {})] * 2)),
        ("gpt-oss", "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.time <|constrain|>json<|message|>{}", ("", "Wait.", [("time", {})])),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>fin", ("Hm", "", [])),
        ("qwen3-coder", "Well\n\n<tool_call>\n<function=get.weather><parameter=days>soon</parameter></function>", ("", "Well", [("get.weather", {"days": "soon"})])),
        ("qwen3-coder", "<tool_call>\n<function=other>\n</function>", ("", "<tool_call>\n<function=other>\n</function>", [])),
        ("gemma4", '<|tool_call>call:get.weather{ city: Oslo , "code": "a,b"}<tool_call|>', ("", "", [("get.weather", {"city": "Oslo ", "code": "a,b"})])),
    ],
)  # fmt: skip
def test_what_models_write_though_their_templates_do_not(family, turn, expected):
    family = FAMILIES[family]
    assert loaded(read(prepare(family.pipeline, **ASKED), family.encode(turn))) == expected


def test_channels_are_read_with_no_tools_too():
    family = FAMILIES["gpt-oss"]
    ids = family.encode(family.writes("Hi", "User greets."))
    assert read(prepare(family.pipeline, messages=ask("Hi")), ids) == ("User greets.", "Hi", [])


def test_a_template_whose_calls_no_form_reads_gets_the_common_one(caplog):
    caplog.set_level("INFO")
    family = trl_family("lfm2_2_5_v2")
    assert pipeline_for(family.tokenizer).tool_form == "hermes (described)"
    assert "writes calls in no known form" in caplog.text
    assert "To call one, reply in this form:\n<tool_call>" in family.prompt(**ASKED)


@pytest.mark.parametrize("form", CALL_FORMS, ids=lambda form: form.name)
def test_the_setting_overrides_the_choice(form):
    tokenizer = byte_tokenizer()
    pipeline = pipeline_for(tokenizer, reply_format=f"{form.name}, Mistral-Think")
    assert (pipeline.tool_form, pipeline.thinking_form) == (f"{form.name} (described)", "mistral-think")  # fmt: skip
    prepared = prepare(pipeline, **ASKED)
    assert form.heads[0].partition("{name}")[0][:9] in tokenizer.decode(prepared.prompt_ids)
    turn = "[THINK]Hm[/THINK]" + form.write([("get.weather", NESTED)])
    assert loaded(read(prepared, tokenizer.encode(turn))) == ("Hm", "", [("get.weather", NESTED)])


def test_an_unknown_form_is_refused_with_the_known_ones():
    with pytest.raises(SetupError, match=r"^reply_format: no form is called 'xml'.*qwen-xml"):
        pipeline_for(byte_tokenizer(), reply_format="xml")
