"""Scoring a prompt, in pieces."""

import pytest
import torch

from tests.support import local
from tests.support.models import load_stock, reference
from tokenwire_workers.causal.scheduler import MAX_SCORED
from tokenwire_workers.engine import generation

ECHO = {"echo": True, "logprobs": True, "top_logprobs": 20, "temperature": 0}


def prompt_of(length):
    return [3 + i * i % 251 for i in range(length)]


def check_scores(folder, prompt, result):
    stock = load_stock(folder)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    (event,) = [event for event in result.events if event["type"] == "prompt_scores"]
    assert [score["token_id"] for score in event["scores"]] == prompt
    expected = stock[range(len(prompt) - 1), prompt[1:]].tolist()
    assert [each["logprob"] for each in event["scores"][1:]] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("backend", ["fused", "batched", "plain"])
def test_a_step_scores_a_bounded_number_of_tokens(model_folder, backend, monkeypatch):
    model = local.load(model_folder(), backend=backend, prefill_tokens=4096)
    rows, described = [], []
    forward, describe = model.decoder._backend.forward, generation.describe_score

    def counted_forward(chunks):
        rows.append(sum(chunk.num_logits for chunk in chunks))
        described.append(0)
        return forward(chunks)

    def counted_describe(*arguments):
        described[-1] += 1
        return describe(*arguments)

    monkeypatch.setattr(model.decoder._backend, "forward", counted_forward)
    monkeypatch.setattr(generation, "describe_score", counted_describe)
    # The first one's last token is left for a chunk of its own.
    prompts = [prompt_of(length) for length in (3 * MAX_SCORED + 1, 300, 1, 2)]
    results = local.run(model, *(ECHO | {"prompt": each, "max_tokens": 2} for each in prompts))
    assert max(rows + described) <= MAX_SCORED + 2 * len(prompts)
    for prompt, result in zip(prompts, results, strict=True):
        check_scores(model_folder(), prompt, result)
        assert result.ids == reference(model_folder(), prompt, 2)[0]


def test_a_prompt_that_starts_over_has_each_score_once(model_folder):
    model, prompt = local.load(model_folder(), prefill_tokens=5), prompt_of(70)
    scored = local.prepare(model, **ECHO, prompt=prompt, max_tokens=0)
    for _ in range(2):
        model.decoder.step([scored])
    model.decoder.forget(scored)
    (result,) = local.finish(model, scored)
    check_scores(model_folder(), prompt, result)
    assert result.finish == "max_length"
