"""Thinking that is ended by a budget or a command, in each form."""

import json
from concurrent.futures import wait
from dataclasses import replace
from threading import Event

import pytest

from tests.support.checking import begin
from tests.support.continuing import claim_for
from tests.support.families import FAMILIES, pipeline_for, prepare, read, summary
from tests.support.http import TOOLS, ask
from tests.support.models import EOS, byte_tokenizer
from tokenwire.errors import TokenwireError
from tokenwire.protocol import Frame
from tokenwire_workers.batch import SampledToken

THINKERS = ("qwen3", "qwen3.5", "ministral3", "gemma4", "gpt-oss")
each_thinker = pytest.mark.parametrize("family", [FAMILIES[n] for n in THINKERS], ids=THINKERS)
SCHEMA = {"const": {"a": 1}}
ASKED = {"messages": ask("Hi"), "reasoning_effort": "low"}


def play(generation, wishes):
    """A model writes `wishes` as far as it may, and then what it must, until it has a choice."""
    wishes = list(wishes)
    while not generation.finished:
        banned = generation.banned_tokens()
        if wishes and (banned is None or not banned[wishes[0]]):
            token = wishes.pop(0)
        elif way_out := generation.text.way_out_of_thought():
            assert not wishes or not generation.fits(wishes[0])
            token, wishes = way_out[0], []
            assert not banned[token]
        else:
            break
        assert generation.fits(token)
        generation.add(SampledToken(token))
    events = generation.take_update()["events"]
    if generation.is_withheld:  # until its answer has been checked
        wait([check.verdict for check in generation.checks.pending])
        events += generation.take_update()["events"]
    return events


def opening(family):
    return family.encode(family.writes("", "wvk8").partition("wvk8")[0].rstrip())


def said(events):
    return summary(map(json.loads, events))


@each_thinker
@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["free", "schema"])
@pytest.mark.parametrize(("budget", "kept"), [(0, ""), (2, "ab"), (3, "ab🙂"), (7, "ab🙂日")])
def test_a_budget_ends_it_after_a_whole_character(family, schema, budget, kept):
    claim = claim_for(**ASKED, thinking_budget=budget, json_schema=schema)
    generation = begin(family.pipeline, claim, family.eos_ids)
    events = play(generation, opening(family) + family.encode("ab🙂日本語 and on"))
    events += play(generation, family.encode('{"a": 1}' + family.ends[0]))
    assert said(events) == (kept, '{"a": 1}', [])
    assert generation.finish_reason == "eos_token"


@each_thinker
def test_a_command_holds_across_a_move_at_any_token(family):
    claim = claim_for(**ASKED, json_schema=SCHEMA)
    first = begin(family.pipeline, claim, family.eos_ids)
    before = play(first, opening(family) + family.encode("Hm"))
    claim.end_thinking.set()
    ending = play(first, family.encode("more"))
    assert ending
    for count in range(len(ending) + 1):
        logged = [Frame.of("token", event) for event in before + ending[:count]]
        second = begin(family.pipeline, replace(claim, events=logged), family.eos_ids)
        rest = play(second, [])
        assert second.token_ids == first.token_ids
        rest += play(second, family.encode('{"a": 1}'))
        assert said(logged + rest) == ("Hm", '{"a": 1}', [])


@each_thinker
def test_a_reply_that_is_not_thinking_is_unchanged(family):
    claim = claim_for(**ASKED)
    generation = begin(family.pipeline, claim, family.eos_ids)
    ids = family.encode(family.writes("Yes, it is.", "Hm"))
    events = play(generation, ids[:-5])
    claim.end_thinking.set()
    assert said(events + play(generation, ids[-5:])) == ("Hm", "Yes, it is.", [])


def test_gpt_oss_may_still_call_a_tool_but_not_think_for_ever():
    family = FAMILIES["gpt-oss"]
    claim = claim_for(**ASKED, tools=TOOLS, thinking_budget=2)
    thought = opening(family) + family.encode("Hmmm")
    call = family.encode(family.writes(calls=[("weather", {"city": "Oslo"})]))
    calling = begin(family.pipeline, claim, family.eos_ids)
    events = play(calling, thought) + play(calling, call)
    assert said(events) == ("Hm", "", [("weather", '{"city": "Oslo"}')])
    stubborn = begin(family.pipeline, claim, family.eos_ids)
    events = play(stubborn, thought) + play(stubborn, thought) + play(stubborn, family.encode("No"))
    assert said(events) == ("Hm", "No", [])


def declaring(**closer):
    tokenizer = byte_tokenizer()
    fields = {
        "thinking": {"open": "((", "content": "text"} | closer,
        "content": {"content": "text"},
    }
    tokenizer.response_template = {"start_anchor": "[assistant]", "fields": fields}
    return pipeline_for(tokenizer), lambda text: tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("closer", [{"close": "))"}, {"close_pattern": r"\s*\)\)"}])
def test_a_declared_form(closer):
    pipeline, encode = declaring(**closer)
    claim = replace(claim_for(**ASKED), end_thinking=Event())
    generation = begin(pipeline, claim, [EOS])
    events = play(generation, encode("((Hm"))
    claim.end_thinking.set()
    events += play(generation, encode("mm")) + play(generation, encode("Yes"))
    assert said(events) == ("Hm", "Yes", [])


def test_a_budget_is_refused_where_no_text_is_known_to_end_a_thought():
    with pytest.raises(TokenwireError, match="thinking_budget: "):
        prepare(declaring(close_pattern=r"\d+")[0], **ASKED, thinking_budget=3)


def test_a_thought_that_the_prompt_began_keeps_its_next_space():
    family = FAMILIES["qwen3"]
    for begun, kept in (("<think>with its", " own"), ("<think>", "own")):
        messages = [*ask("Hi"), {"role": "assistant", "content": begun}]
        prepared = prepare(family.pipeline, messages=messages, continue_final_message=True)
        assert read(prepared, family.encode(" own"))[0] == kept
