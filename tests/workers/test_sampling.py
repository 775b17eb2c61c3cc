from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support import local
from tests.support.models import load_stock, save_model
from tokenwire.request import Request
from tokenwire_workers.kernels.cpu.truncation import truncate
from tokenwire_workers.sampling import Sampler, sample, truncate_on_device

DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def sampler(prompt=(), **options):
    return Sampler(Request(prompt="x", **options), DEFAULTS, prompt)


def logits_of(size, spread=2.0, rows=1):
    return torch.randn(rows, size, generator=torch.Generator().manual_seed(0)) * spread


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("options", "stock", "size", "spread"),
    [
        ({}, [], 600, 3),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)], 600, 2),
        ({"top_k": 5}, [TopKLogitsWarper(5)], 600, 2),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)], 3000, 3),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)], 600, 2),
        ({"temperature": 2, "top_k": 20, "top_p": 0.5}, [TemperatureLogitsWarper(2.0), TopKLogitsWarper(20), TopPLogitsWarper(0.5)], 600, 2),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)], 3000, 0.1),  # more than the first candidates
        ({"top_k": 1500}, [TopKLogitsWarper(1500)], 3000, 0.1),
        ({"top_k": 9999}, [], 600, 3),
    ],
)  # fmt: skip
def test_draws_follow_the_distribution_of_transformers(options, stock, size, spread, device):
    draws = 3000
    logits = warped = logits_of(size, spread)
    for warper in stock:
        warped = warper(None, warped)
    expected, order = warped[0].softmax(-1).sort(descending=True)
    samplers = [sampler(seed=seed, **options) for seed in range(draws)]
    counts = Counter(d.token_id for d in sample(logits.repeat(draws, 1).to(device), samplers))
    found = torch.tensor([counts[token] / draws for token in order.tolist()])
    assert found[expected == 0].sum() == 0
    # Kolmogorov-Smirnov at the 0.1% level.
    assert (found.cumsum(0) - expected.cumsum(0)).abs().max() < 1.95 / draws**0.5


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_is_drawn_alike_alone_and_beside_any_others(device):
    mixes = [{}, {"temperature": 0}, {"top_p": 0.99}, {"top_k": 3}, {"min_p": 0.1}]
    mixes += [{"top_logprobs": 3}, {"logit_bias": {"7": 5}}, {"temperature": 9, "top_p": 0.9}]
    options = [mixes[seed % len(mixes)] | {"seed": seed} for seed in range(64)]
    logits = logits_of(5000, rows=64).to(device)
    alone = [sample(logits[[i]], [sampler(**each)])[0] for i, each in enumerate(options)]
    assert sample(logits, [sampler(**each) for each in options]) == alone


@pytest.mark.parametrize("device", DEVICES)
def test_penalties_and_bias(device):
    penalised = sampler(
        [1, 2],
        temperature=0,
        repetition_penalty=1.5,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        logit_bias={"4": 1, "9": -3},
    )
    for token in (3, 4, 3):
        penalised.accept(token)
    logits = logits_of(10)
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[1, 2, 3, 4]]), logits.clone())
    expected[0, [3, 4, 9]] += torch.tensor([-0.5 - 2 * 0.25, 1 - 0.5 - 0.25, -3])
    logits = logits.to(device)
    assert sample(logits, [penalised])[0].token_id == expected.argmax()
    torch.testing.assert_close(logits.cpu(), expected)


@pytest.mark.parametrize("spread", [0.1, 3, 60])
def test_the_cpu_kernel_and_the_gpus_torch_code_cut_alike(spread):
    options = [
        {"top_k": k, "top_p": p, "min_p": m}
        for k in (0, 7, 1500)
        for p in (0.3, 0.9, 1)
        for m in (0, 0.01)
    ]
    logits = logits_of(3072, spread, len(options))
    weights, samplers = (
        (logits - logits.amax(-1, True)).exp(),
        [sampler(**each) for each in options],
    )
    quick, settled = truncate_on_device(weights, samplers, 1024)
    exact, everyone = truncate_on_device(weights, samplers, 4096)
    for row, each in zip(weights.numpy(), options, strict=True):
        truncate(row, **each)
    assert (everyone.all(), settled.all(), settled.any()) == (True, False, True)
    assert torch.equal(weights, exact)
    assert torch.equal(quick[settled], exact[settled])


def test_logprobs_are_the_models_own():
    logits = logits_of(300)
    expected = logits[0].log_softmax(-1)
    options = {"temperature": 0.3, "logit_bias": {"5": 100}, "top_logprobs": 2}
    (drawn,) = sample(logits, [sampler(**options)])
    assert (drawn.token_id, drawn.logprob) == (5, pytest.approx(expected[5].item()))
    assert [token for token, _ in drawn.top] == expected.topk(2).indices.tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_p": 0.5, "logprobs": True}])
def test_a_broken_row_draws_nothing_and_spoils_no_other(options, device):
    logits = logits_of(2000, rows=3).to(device)
    logits[0, 9], logits[1] = torch.nan, -torch.inf
    (healthy,) = sample(logits[[2]], [sampler(**options)])
    drawn = sample(logits, [sampler(**options) for _ in range(3)])
    assert [each.token_id for each in drawn] == [None, None, healthy.token_id]


def test_defaults_come_from_the_generation_config(tmp_path):
    folder = save_model(tmp_path)
    config = load_stock(folder).generation_config
    config.update(do_sample=True, top_k=1)
    config.save_pretrained(folder)
    request = {"prompt": "Hello", "max_tokens": 20, "seed": 1, "ignore_eos": True}
    default, greedy, free = local.run(
        local.load(folder), request, request | {"temperature": 0}, request | {"top_k": 0}
    )
    assert default.ids == greedy.ids != free.ids
