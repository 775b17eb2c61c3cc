import itertools
import random

import pytest
from transformers import AutoTokenizer

from tests.support.families import pipeline_for, prepare
from tests.support.http import ask
from tests.support.models import byte_tokenizer
from tests.support.tools import fetched
from tokenwire import TokenwireError
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire.settings import DEFAULT_MODEL

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def real():
    tokenizer = AutoTokenizer.from_pretrained(fetched(DEFAULT_MODEL))
    return tokenizer, pipeline_for(tokenizer, context=8192)


def words(size):
    choices = random.Random(0).choices(
        [" the", " quick", "  fox", ".\n", " 日本", " 12", "s"], k=size
    )
    return "".join(choices)[:size]


@pytest.fixture
def sizes(real, monkeypatch):
    """The characters in each call to the tokenizer."""
    sizes, encode = [], type(real[0]).__call__

    def counted(self, texts, **options):
        sizes.append(sum(map(len, texts)))
        return encode(self, texts, **options)

    monkeypatch.setattr(type(real[0]), "__call__", counted)
    return sizes


@pytest.mark.parametrize("unit", [words(2**16 + 1), "<|im_end|>", "a"], ids=len)
@pytest.mark.parametrize("field", ["prompt", "messages"])
def test_tokenizing_stops_at_the_context(real, unit, field, sizes):
    _, pipeline = real
    text = unit * (2**21 // len(unit))
    for _ in range(4):
        with pytest.raises(TokenwireError, match=r"is 8192 tokens, .* has over 8192") as refusal:
            prepare(pipeline, **{field: text if field == "prompt" else ask(text)})
    assert refusal.value.code == "context_length_exceeded"
    assert sum(sizes) < 2**17


def test_a_huge_text_of_few_tokens_is_never_tokenized_whole(real, sizes):
    tokenizer, text = real[0], " " * (2**21 - 3) + "<|im_end|>"  # which lies across a window's end
    ids = prepare(pipeline_for(tokenizer, context=2**17), prompt=text).prompt_ids
    assert (tokenizer.decode(ids), ids[-1]) == (text, tokenizer.eos_token_id)
    assert max(sizes) < 2**15


def test_a_long_prompt_that_just_fits_is_tokenized_whole(real):
    tokenizer, pipeline = real
    text = " something" * 8191
    assert prepare(pipeline, prompt=text).prompt_ids == tokenizer.encode(text)
    with pytest.raises(
        TokenwireError,
        match="prompt: This model's maximum context length is 8192 tokens, and the prompt has 8192,",
    ):
        prepare(pipeline, prompt=text + " something")


@pytest.mark.parametrize("text", [words(200_000), "def f():\n    pass\n" * 9000, "日本語です。" * 9000], ids=len)  # fmt: skip
def test_counting_is_exact_past_the_context_too(real, text):
    tokenizer, pipeline = real
    messages = ask(text)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert pipeline.count(Claim(":id", "", 0, Request(messages=messages), None, [], 0)) == len(ids)


def test_truncation_keeps_the_system_message_and_moves_in_large_steps():
    tokenizer, history, prompts = byte_tokenizer(), [SYSTEM], []
    pipeline = pipeline_for(tokenizer, context=2000)
    for turn in range(100):
        history += ask(f"Question {turn}")
        ids = prepare(pipeline, messages=history, truncation="auto", max_tokens=200).prompt_ids
        prompts.append(prompt := tokenizer.decode(ids))
        assert prompt.startswith("<s>[system]Be brief.<|end|>[user]Question ")
        assert prompt.endswith(f"Question {turn}<|end|>[assistant]")
        assert min(1000, 40 * turn) < len(ids) <= 1800
        history.append({"role": "assistant", "content": "That is my answer."})
    moves = sum(not after.startswith(before) for before, after in itertools.pairwise(prompts))
    assert 3 <= moves <= 10
    with pytest.raises(TokenwireError, match="no room"):
        prepare(pipeline, messages=history)


def test_truncation_of_one_long_turn_keeps_its_question_and_its_last_calls_with_their_results():
    tokenizer, history = byte_tokenizer(), [SYSTEM, *ask("Old"), *ask("The task")]
    pipeline = pipeline_for(tokenizer, context=1000)
    for n in range(30):
        call = {"id": f"c{n}", "function": {"name": f"tool{n}"}}
        history.append({"role": "assistant", "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": f"c{n}", "content": f"result{n}"})
    prompt = tokenizer.decode(prepare(pipeline, messages=history, truncation="auto").prompt_ids)
    assert prompt.startswith("<s>[system]Be brief.<|end|>[user]The task<|end|>[assistant]<tool_")
    assert "result29" in prompt
    assert prompt.count("<tool_call>") == prompt.count("<tool_response>") < 30
    with pytest.raises(TokenwireError, match="no room"):
        prepare(pipeline, messages=[SYSTEM, *ask("Old"), *ask("a" * 1000)], truncation="auto")
