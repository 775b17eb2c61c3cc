"""A reply that is cut and continued is the reply that it would have been."""

import json
from dataclasses import replace

import pytest

from tests.support.continuing import claim_for, deltas, moved, run_claims
from tests.support.families import FAMILIES, summary
from tests.support.http import TOOLS, ask
from tests.support.local import load
from tests.support.models import save_model
from tokenwire.errors import TokenwireError
from tokenwire_workers.text.prompting.encoder import NeedsLargerContext

QWEN = FAMILIES["qwen3"]
SAMPLED = {"seed": 7, "temperature": 1, "presence_penalty": 0.7, "repetition_penalty": 1.2}
COLOURS = {"type": "array", "items": {"enum": ["red", "grün"]}, "minItems": 3, "maxItems": 3}
UNTHINKING = {"messages": ask("Hi"), "reasoning_effort": "none"}
PLAIN = {"prompt": "Hi", "ignore_eos": True, "max_tokens": 12} | SAMPLED


def favouring(*texts):
    return {"logit_bias": {str(token): 8 for text in texts for token in QWEN.encode(text)}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return QWEN.save(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, backend="fused", threads=1)


@pytest.fixture(scope="module")
def other(folder):
    return load(folder, backend="fused", threads=1, max_context=512, speculation="off")


@pytest.fixture(scope="module")
def earlier(model):
    return run_claims(model, claim_for(**PLAIN))[0]


CASES = {
    "plain": (PLAIN | {"logprobs": True}, lambda reply: len(reply.ids) == 12),
    "characters": ({"prompt": "Hi", "regex": "[🙂日é]{5}"}, lambda reply: len(reply.ids) > 10),
    "a stop string": (
        {"prompt": "Hi", "regex": "[ab]{4}END[ab]{4}", "stop": "END"},
        lambda reply: (len(reply.text), reply.finish) == (4, "stop_sequence"),
    ),
    "thinking, then a schema": (
        {"messages": ask("Hi"), "json_schema": COLOURS, "thinking_budget": 6}
        | favouring("<think>"),
        lambda reply: summary(reply.tokens)[0] and len(json.loads(reply.text)) == 3,
    ),
    "a tool call": (
        UNTHINKING | {"tools": TOOLS[:1], "tool_choice": TOOLS[0]},
        lambda reply: json.loads(summary(reply.tokens)[2][0][1]),
    ),
}


@pytest.mark.parametrize(("options", "is_as_meant"), CASES.values(), ids=CASES)
def test_cut_at_every_position(model, other, options, is_as_meant):
    options = SAMPLED | {"max_tokens": 100} | options
    if "tools" in options:
        other = model  # the other has no room for them
    (whole,) = run_claims(model, claim_for(**options))
    assert is_as_meant(whole)
    length = len(whole.ids)

    def going_on(earlier, count, new=None):
        return claim_for(earlier, count, **options | {"max_tokens": new or max(1, length - count)})

    cuts = range(length + (whole.finish != "max_length"))
    once = run_claims(model, *(going_on(whole, count) for count in cuts))
    a_step = run_claims(model, *(going_on(whole, count, 1) for count in cuts))
    assert [len(each.ids) for each in a_step] == [min(count + 1, length) for count in cuts]
    twice = run_claims(other, *(going_on(each, len(each.ids)) for each in a_step[: length - 1]))
    for reply in once + twice:
        assert deltas(reply) == deltas(whole)
        assert (reply.finish, reply.text) == (whole.finish, whole.text)


def test_a_continued_reply_moves_at_every_position(model, other):
    (whole,) = run_claims(model, claim_for(**PLAIN))
    claim = claim_for(whole, 5, **PLAIN | {"max_tokens": 7})
    (continued,) = run_claims(model, claim)
    for count, rest in enumerate(
        run_claims(other, moved(claim, continued, n))[0] for n in range(12)
    ):
        assert rest.ids == whole.ids[count:]


def test_inherited_tokens_count_as_prompt(model, earlier):
    generation = model.prepare(claim_for(earlier, 5, **PLAIN))
    update = generation.take_update()
    started, *tokens = map(json.loads, update["events"])
    assert (len(tokens), update["tokens"]) == (5, 0)
    assert started["prompt_tokens"] == earlier.record["prompt_tokens"] + 5
    assert started["system_fingerprint"] == model.fingerprint
    (limited,) = run_claims(model, claim_for(earlier, 5, **PLAIN, max_nfe=3))
    assert (len(limited.ids), limited.finish) == (8, "max_nfe")


def test_a_new_stop_string_ends_it_among_the_inherited(model):
    options = {"prompt": "Hi", "regex": "[a-c]{2}![a-c]{5}"} | SAMPLED
    (whole,) = run_claims(model, claim_for(**options))
    (cut,) = run_claims(model, claim_for(whole, 6, **options, stop="!"))
    assert (cut.text, cut.finish) == (whole.text[:2], "stop_sequence")
    assert cut.record["prompt_tokens"] == whole.record["prompt_tokens"] + 3


def test_other_weights_go_on_and_another_vocabulary_is_refused(earlier, tmp_path, model_folder):
    retrained = load(save_model(tmp_path, seed=1, tokenizer=QWEN.tokenizer), threads=1)
    (reply,) = run_claims(retrained, claim_for(earlier, 5, **PLAIN))
    assert reply.ids[:5] == earlier.ids[:5]
    assert reply.events[0]["system_fingerprint"] != earlier.events[0]["system_fingerprint"]
    with pytest.raises(TokenwireError, match=r"continue_from: .* another vocabulary"):
        load(model_folder(), threads=1).prepare(claim_for(earlier, 5, **PLAIN))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"prompt": "Ho"}, "another prompt"),
        ({"regex": "a*"}, "constraint rejects the token at seq 2"),
        ({"echo": True}, "echo"),
        ({"logprobs": True}, "without the logprobs"),
    ],
)
def test_refusals(model, earlier, change, said):
    with pytest.raises(TokenwireError, match=f"continue_from: .*{said}") as refusal:
        model.prepare(claim_for(earlier, 5, **PLAIN | change))
    assert (refusal.value.code, refusal.value.param) == ("invalid_request", "continue_from")


def test_truncation_cuts_where_it_did(model, other):
    turns = [{"role": role, "content": "word " * 8} for role in ["user", "assistant"] * 20]
    options = SAMPLED | {"messages": turns[:-1], "truncation": "auto", "ignore_eos": True}
    (first,) = run_claims(other, claim_for(**options, max_tokens=8))
    for worker in (other, model):  # left to itself, one would keep less and the other all
        (reply,) = run_claims(worker, claim_for(first, 4, **options, max_tokens=250))
        assert reply.record["prompt_ids"] == first.record["prompt_ids"]
        assert reply.ids[:8] == first.ids


def test_a_full_context_needs_a_larger_one(other):
    options = PLAIN | {"prompt": "a" * 505}
    (full,) = run_claims(other, claim_for(**options))
    with pytest.raises(TokenwireError, match="maximum context length is 512 tokens"):
        other.prepare(claim_for(full, **options))
    with pytest.raises(NeedsLargerContext) as need:
        other.prepare(replace(claim_for(full, **options), largest_context=1000))
    assert need.value.context == 512 + 12
