import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import local
from tests.support.families import FAMILIES, pipeline_for, prepare, read
from tests.support.http import CALL, TOOLS, ask
from tests.support.models import EOS, byte_tokenizer, save_model
from tokenwire.deltas import Parts
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.text.forms import FIRST_RELEASE
from tokenwire_workers.text.parsing.form_parser import FormParser

OSLO = ("weather", '{"city": "Oslo"}')
TRICKY = '{"a": {"b": "}</tool_call>\\"\\\\"}}'


def summary(parts):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in parts.tool_calls]
    return parts.reasoning, parts.text, calls


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (" a < b <tool", ("", " a < b <tool", [])),
        ("<think>\nHm\n</think>\n\nYes <think>", ("Hm\n", "Yes <think>", [])),
        ("<think>Hm </thi", ("Hm </thi", "", [])),
        (f"Well{CALL}\n{CALL}\nBye", ("", "WellBye", [OSLO, OSLO])),
        (f'<tool_call>{{"name":"weather","arguments":{TRICKY}}}</tool_call>', ("", "", [("weather", TRICKY)])),
        ('<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>', ("", "", [OSLO])),
        ('<tool_call>{"name": "weather"}', ("", "", [("weather", "{}")])),
        ('<tool_call>{"name": "weather", "arguments": {"ci', ("", "", [("weather", '{"ci')])),
        (CALL.replace("weather", "unknown"), ("", CALL.replace("weather", "unknown"), [])),
        (CALL.removesuffix("</tool_call>") + CALL.removesuffix("</tool_call>") + "Bye", ("", "Bye", [OSLO, OSLO])),
        (CALL.replace("}}", '}}, {"name": "weather", "arguments": {}}'), ("", "", [OSLO, ("weather", "{}")])),
        (f"I use <tool_call> tags:{CALL}", ("", "I use <tool_call> tags:", [OSLO])),
        ("<tool_call>no JSON</tool_call>!", ("", "<tool_call>no JSON</tool_call>!", [])),
    ],
)  # fmt: skip
@given(cuts=st.lists(st.integers(0, 160), max_size=30))
def test_tags_read_the_same_however_the_text_is_cut(said, expected, cuts):
    parser, parts = FormParser(FIRST_RELEASE, {"weather": {}}), Parts()
    edges = sorted({0, *cuts, len(said)})
    for start, end in itertools.pairwise(edges):
        parts.add(parser.add(said[start:end]).fields())
        parser.ending_with("", final=False)
    parts.add(parser.ending_with("", final=True).fields())
    assert summary(parts) == expected


def say(model, tokenizer, text, **options):
    generation, result, parts = (
        local.prepare(model, messages=ask("Hi"), **options),
        local.Result(),
        Parts(),
    )
    for token in [*tokenizer.encode(text, add_special_tokens=False), EOS]:
        generation.add(SampledToken(token))
        result.take(generation.take_update())
    for event in [*result.tokens, json.loads("{" + result.record["tail"] + "}")]:
        parts.add(event)
    return summary(parts)


def test_a_model_that_declares_its_own_format(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["[CALL]", "[/CALL]"]})
    tokenizer.response_template = {
        "start_anchor": "[assistant]",
        "fields": {
            "thinking": {"open": "((", "close": "))", "content": "text"},
            "tool_calls": {
                "open": "[CALL]",
                "close": "[/CALL]",
                "content": "json",
                "repeats": True,
            },
            "content": {"content": "text"},
        },
    }
    model = local.load(save_model(tmp_path, tokenizer=tokenizer))
    call = '[CALL]{"name": "weather", "arguments": {"city": "Oslo"}}[/CALL]'
    assert say(model, tokenizer, f"((Hm))Well ({call}(", tools=TOOLS) == ("Hm", "Well ((", [OSLO])
    assert say(model, tokenizer, call.replace("arguments", "parameters"), tools=TOOLS)[2] == [OSLO]
    for body in ("no JSON", '{"name": "unknown"}'):
        said = say(model, tokenizer, f"[CALL]{body}[/CALL] Bye", tools=TOOLS)
        assert said == ("", f"{body}[/CALL] Bye", [])


def declaring(call_opener, call_closer, template=None):
    tokenizer = byte_tokenizer(template) if template else byte_tokenizer()
    calls = {"open": call_opener, "close": call_closer, "content": "json", "repeats": True}
    thinking = {"open": "((", "close": "))", "content": "text"}
    content = {"close": " </s>", "content": "text"}
    fields = {"thinking": thinking, "tool_calls": calls, "content": content}
    tokenizer.response_template = {"start_anchor_pattern": r"assistant\W", "fields": fields}
    return tokenizer


BODY = '{"name": "weather", "arguments": {"city": "Oslo"}}'


@pytest.mark.parametrize(
    ("closer", "said", "expected"),
    [
        ("!</s>", f"[CALL]{BODY}!</s>", ("", "", [OSLO])),
        ("!", f"[CALL]{BODY}</s>", ("", "", [OSLO])),
        ("!", "((Hm))\n\nYes\n\nNo </s>", ("Hm", "Yes\n\nNo", [])),
        ("!", "\nYes</s>", ("", "\nYes", [])),
        ("!", "((Hm</s>", ("Hm", "", [])),
        ("!", "[CALL]no JSON! Bye</s>", ("", "no JSON! Bye", [])),
    ],
)
def test_a_declared_formats_end_tokens_and_blank_lines(closer, said, expected):
    tokenizer = declaring("[CALL]", closer)
    prepared = prepare(pipeline_for(tokenizer), messages=ask("Hi"), tools=TOOLS)
    assert read(prepared, tokenizer.encode(said, add_special_tokens=False)) == expected


def test_declared_thinking_is_read_beside_calls_in_a_known_form():
    tokenizer = declaring("<tool_call>", "</tool_call>", FAMILIES["qwen2.5"].template)
    strict = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    prepared = prepare(pipeline_for(tokenizer), messages=ask("Hi"), tools=strict)
    assert read(prepared, tokenizer.encode(f"((Hm)){CALL}")) == ("Hm", "", [OSLO])


@pytest.mark.parametrize("special", [False, True])
def test_tags_that_are_tokens_and_thinking_that_the_template_opens(tmp_path, special):
    tokenizer = byte_tokenizer("{% for m in messages %}{{ m.content }}{% endfor %}<think>\n")
    tokenizer.add_tokens(
        ["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=special
    )
    model = local.load(save_model(tmp_path, tokenizer=tokenizer))
    assert say(model, tokenizer, f"Hm</think>Yes{CALL}", tools=TOOLS) == ("Hm", "Yes", [OSLO])
    closing, opening = tokenizer.convert_tokens_to_ids(["</think>", "<tool_call>"])
    eager = {"logit_bias": {str(closing): 100, str(opening): 100}, "tool_choice": TOOLS[1]}
    (forced,) = local.run(model, {"messages": ask("Hi"), "tools": TOOLS} | eager)
    assert forced.ids[:2] == [closing, opening]
    assert (forced.text, forced.finish) == ("", "eos_token")
    assert any("tool_calls" in token for token in forced.tokens)
