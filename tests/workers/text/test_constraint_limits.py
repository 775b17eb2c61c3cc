"""What a constraint may spell, and what it may cost."""

import itertools
import json

import numpy as np
import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

from tests.support.families import CONTEXT, FAMILIES, each_form, pipeline_for, prepare
from tests.support.models import byte_tokenizer
from tests.support.tools import fetched
from tests.workers.text.test_constraints import ASKED, fits, wander
from tokenwire import TokenwireError
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire.settings import DEFAULT_MODEL
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.text.constraints import constraint as module
from tokenwire_workers.upstream.continuation import Continuation

QWEN = FAMILIES["qwen2.5"]
SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0}


def generation_of(pipeline, eos_ids, **fields):
    claim = Claim(":id", "fence", 0, Request(**ASKED | fields), None, [], 0)
    prompt_ids, text, constraint = pipeline.prepare(claim)
    return Generation(claim, prompt_ids, text, eos_ids, CONTEXT, constraint)


def step_on_a_mask(generation):
    if (banned := generation.banned_tokens()) is not None:
        generation.add(SampledToken(int(np.argmin(banned))))


def step_upstream(generation):
    if Continuation(generation, SAMPLING).next_call():  # which has added the forced tokens
        step_on_a_mask(generation)


each_engine = pytest.mark.parametrize("step", [step_on_a_mask, step_upstream])


@pytest.fixture(scope="module")
def real():
    tokenizer = AutoTokenizer.from_pretrained(fetched(DEFAULT_MODEL))
    return tokenizer, pipeline_for(tokenizer, eos_ids=[tokenizer.eos_token_id])


@pytest.mark.parametrize("text", ["a<|im_end|>b", "<|im_end|>", "see <filename> here"])
@each_engine
def test_a_special_token_that_is_spelt_is_plain_text(real, text, step):
    tokenizer, pipeline = real
    for fields, reply in [
        ({"json_schema": {"const": text}}, json.dumps(text)),
        ({"regex": text.replace("|", r"\|")}, text),
        ({"grammar": f'root ::= "{text}"'}, text),
    ]:
        generation = generation_of(pipeline, [tokenizer.eos_token_id], **fields)
        while not generation.finished:
            step(generation)
        assert generation.finish_reason == "eos_token"
        assert tokenizer.decode(generation.token_ids, skip_special_tokens=True) == reply


@each_form
@pytest.mark.parametrize("forced", [True, False])
def test_a_strict_tools_value_may_spell_the_end_token(family, forced):
    value = f"a{family.ends[0]}b"
    parameters = {"properties": {"word": {"enum": [value]}}, "required": ["word"]}
    tool = {"function": {"name": "f", "parameters": parameters, "strict": True}}
    turn = family.writes(calls=[("f", {"word": ""})])
    choice = tool if forced else "auto"
    prepared = prepare(family.pipeline, **ASKED, tools=[tool], tool_choice=choice)
    _, text, calls = wander(family, prepared, 0, turn[: turn.index("word")])
    assert (text, calls) == ("", [("f", json.dumps({"word": value}))])


def test_forced_text_is_not_normalized():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    constraint = prepare(pipeline_for(tokenizer), prompt="Hi", regex="e\u0301!").constraint
    assert tokenizer.decode(constraint.forced()) == "e\u0301!"


@each_engine
@pytest.mark.parametrize(("rest", "reason"), [("", "eos_token"), ('"b"', "constraint_violation")])
def test_a_grammar_may_name_the_end_token_only_at_its_end(step, rest, reason):
    grammar = f'start: "a" <|im_end|> {rest}'
    generation = generation_of(QWEN.pipeline, QWEN.eos_ids, grammar=grammar)
    while not generation.finished:
        step(generation)
    assert generation.finish_reason == reason


def test_an_end_token_in_mid_reply_is_a_violation():
    generation = generation_of(QWEN.pipeline, QWEN.eos_ids, regex="ab")
    for token in QWEN.encode("a<|im_end|>"):
        generation.add(SampledToken(token))
    assert generation.finish_reason == "constraint_violation"


def test_lenient_drops_no_keyword():
    lenient = {"x-guidance": {"lenient": True}, "oneOf": [{"type": "array"}, {"minItems": 1}]}
    assert fits(QWEN, "[1, 1]", json_schema=lenient)
    unique = lenient | {"uniqueItems": True}
    for fields in ({"json_schema": unique}, {"grammar": f"start: %json {json.dumps(unique)}"}):
        with pytest.raises(TokenwireError, match="uniqueItems"):
            prepare(QWEN.pipeline, **ASKED, **fields)


def test_only_a_real_schema_in_a_grammar_is_read_as_one():
    grammar = 'start: "%json {" /%json {2}/ n // %json {\nn: %json {"multipleOf": 0.07} # "'
    assert fits(QWEN, "%json {%json  0.14<|im_end|>", grammar=grammar)


def test_a_grammar_that_branches_too_much_is_ended_by_its_count_of_items(real, monkeypatch):
    monkeypatch.setattr(module, "thread_time", lambda: 0)
    tokenizer, pipeline = real
    grammar = 'root ::= "." rest "."\nrest ::= [^.] rest | ""'
    constraint = prepare(pipeline, prompt="Hi", grammar=grammar).constraint
    with pytest.raises(TokenwireError, match=r"too costly to follow.*50000"):
        for token in tokenizer.encode("." + " word" * 20):
            constraint.accept(token)
            constraint.banned()


@pytest.mark.parametrize(("seconds", "is_ended"), [(0.01, False), (0.1, True)])
@pytest.mark.parametrize("upstream", [False, True])
def test_a_reply_that_takes_too_much_of_the_engine_is_ended(
    monkeypatch, seconds, is_ended, upstream
):
    monkeypatch.setattr(module, "thread_time", itertools.count(0, seconds).__next__)
    generation = generation_of(QWEN.pipeline, QWEN.eos_ids, regex="[ab]*", max_tokens=100)
    (token,) = QWEN.encode("a")
    while not generation.finished:
        if upstream and not generation.fits(token):
            step_upstream(generation)
        elif upstream or generation.banned_tokens() is not None:
            generation.add(SampledToken(token))
    assert generation.finish_reason == ("constraint_violation" if is_ended else "max_length")
    assert len(generation.token_ids) < 5 or not is_ended


def chain(link, end, length=9000):
    return "".join(link.format(n, n + 1) for n in range(length)) + end.format(length)


_REFS = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {"const": 1}}


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": "start: r0\n" + chain("r{}: r{}\n", 'r{}: "1"')},
        {"grammar": "start: R0\n" + chain("R{}: R{}\n", 'R{}: "1"')},
        {"grammar": "root ::= r0\n" + chain("r{} ::= r{}\n", 'r{} ::= "1"')},
        {"json_schema": {"$ref": "#/$defs/0", "$defs": _REFS}},
        {"grammar": "\n" * 120_000 + 'root ::= "1"'},
    ],
    ids=["rules", "terminals", "gbnf", "refs", "blank lines"],
)
def test_a_grammar_that_is_deep_or_sparse_neither_ends_nor_freezes_the_process(fields):
    assert fits(QWEN, "1", **fields)


def test_a_long_forced_text_is_tokenized_a_little_at_a_time(real):
    tokenizer, pipeline = real
    constraint = prepare(pipeline, prompt="Hi", regex="(héllo world ){3000}").constraint
    forced = constraint.forced()
    assert len(forced) == 32
    assert ("héllo world " * 32).startswith(tokenizer.decode(forced))
