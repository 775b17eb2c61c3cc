import openai
import pytest
import torch

from tests.support.models import byte_tokenizer, load_stock


def test_lists_of_prompts_and_of_token_ids(system, sdk):
    prompts = [system.script(word).prompt for word in ("red", " blue")]
    for given in (prompts, [byte_tokenizer().encode(prompt) for prompt in prompts]):
        answer = sdk.completions.create(model="tiny", prompt=given, n=2)
        assert [(c.index, c.text) for c in answer.choices] == list(
            enumerate(["red"] * 2 + [" blue"] * 2)
        )
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (26, 8)
        assert sdk.completions.create(model="tiny", prompt=given[0]).choices[0].text == "red"


def test_sixteen_tokens_unless_told_otherwise(system, sdk):
    (choice,) = sdk.completions.create(model="tiny", prompt=system.script("a" * 20).prompt).choices
    assert (choice.text, choice.finish_reason) == ("a" * 16, "length")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(system, sdk, max_tokens):
    ids = byte_tokenizer().encode("café au")
    logprobs = load_stock(system.model)(torch.tensor([ids])).logits[0].log_softmax(-1)
    options = {"model": "tiny", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": 0}
    for prompt in ("café au", ids):
        (choice,) = sdk.completions.create(prompt=prompt, **options).choices
        scores = choice.logprobs
        assert choice.text.startswith("café au")
        assert len(scores.tokens) == 9 + max_tokens
        assert scores.tokens[:5] == ["<s>", "c", "a", "f", "bytes:\\xc3"]
        assert scores.text_offset[:9] == [0, 0, 1, 2, 3, 3, 4, 5, 6]
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[1:9] == pytest.approx(
            logprobs[range(8), ids[1:]].tolist(), abs=1e-3
        )
        best = [max(top.values()) for top in scores.top_logprobs[1:9]]
        assert best == pytest.approx(logprobs[:8].amax(-1).tolist(), abs=1e-3)
    chunks = [
        chunk.choices[0] for chunk in sdk.completions.create(prompt=ids, stream=True, **options)
    ]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [
        score for chunk in chunks for score in chunk.logprobs.token_logprobs
    ] == scores.token_logprobs


def test_one_bad_prompt_refuses_the_call_and_stops_the_others(system, sdk):
    script = system.script("a", endless=True, gated=True)
    with pytest.raises(openai.BadRequestError, match="got 9999"):
        sdk.completions.create(
            model="tiny", prompt=[script.prompt, [9999]], max_tokens=2000, stream=True
        )
    script.allow()
    system.wait_until_idle()
    assert script.computed < 100


@pytest.mark.parametrize(
    ("options", "named"),
    [({"suffix": "x"}, "suffix"), ({"best_of": 2}, "best_of"), ({"prompt": []}, "prompt: must not be empty"), ({"prompt": ["a"] * 65, "n": 2}, "got 130")],
)  # fmt: skip
def test_refusals(sdk, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        sdk.completions.create(**{"model": "tiny", "prompt": "Hi"} | options)
