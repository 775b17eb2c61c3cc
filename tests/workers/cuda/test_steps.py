"""What a step costs the host, and sampling as it is done on a device."""

import numpy as np
import pytest
import torch

from tests.support import local
from tests.support.mixed_run import load_on_the_fast_path
from tests.support.pretended_gpu import WAITED, pretended_gpu
from tokenwire.request import Request
from tokenwire_workers.sampling import Sampler, sample

DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5"])
def test_a_step_with_penalties_and_a_grammar_waits_once(device, family, model_folder):
    model = load_on_the_fast_path(model_folder(family), device, prefill_tokens=8)
    mixes = [{"temperature": 0}, {"top_p": 0.9, "top_logprobs": 2}, {"repetition_penalty": 1.1}]
    mixes += [{"top_k": 5, "presence_penalty": 1}, {"prompt": "x" * 90}, {"regex": "[a-z]{99}"}]
    replies = [local.prepare(model, **{"prompt": "Hi", "ignore_eos": True} | mix) for mix in mixes]
    model.decoder._proposal_rows, model.decoder._await_quick_masks = 0, await_masks
    with pytest.warns(UserWarning) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(6):
                model.decoder.step(replies)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum(WAITED in str(each.message) for each in caught) == 6


def await_masks(states):
    """A mask that is late is sampled by itself, with a wait of its own."""
    for state in states:
        if state.choices:
            state.choices.result()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_penalties_and_masks_change_the_logits_on_a_device_as_on_the_host(device):
    rng, size = np.random.default_rng(0), 1003  # not whole bytes of a mask
    mixes = [
        {},
        {"repetition_penalty": 1.3},
        {"frequency_penalty": 0.5, "logit_bias": {"9": 2}},
        {},
    ]
    samplers = [Sampler(Request(prompt="x", temperature=0, **mix), DEFAULTS, [1, 2, 1]) for mix in mixes]  # fmt: skip
    for sampler in samplers:
        for token in (9, 2, 9, size - 1):
            sampler.accept(token)
    banned = {row: rng.random(size) < 0.5 for row in (2, 0)}
    expected = torch.randn(4, size)
    found = expected.to(device, copy=True)
    drawn = sample(expected, samplers, banned)
    with pretended_gpu():
        assert sample(found, samplers, banned) == drawn
    torch.testing.assert_close(found.cpu(), expected)
    assert expected[2].isinf().tolist() == banned[2].tolist()
