"""Recurrent layers and sliding windows, which keep only the end of a sequence."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import local
from tests.support.caches import use_tensor_cache
from tests.support.models import HYBRIDS, load_stock, random_model, save_model
from tests.workers.backends.test_families import hardware, tokens_of
from tokenwire_workers.backends import recurrent
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.batch import PAGE
from tokenwire_workers.causal.recent import RecentPages
from tokenwire_workers.kernels.cpu.kv_pages import page_bytes

REQUEST = {"max_tokens": 40, "ignore_eos": True, "seed": 0}
# With few tokens to choose from, a reply has many proposals, both right and wrong.
REQUEST |= {"logit_bias": {"50": 16, "51": 13, "52": 12}, "temperature": 1}
WINDOWED = [("gpt_oss", {"sliding_window": 40}), ("gemma4", {})]


def check_every_logit(model, stock, monkeypatch):
    """Returns the chunks that have been run."""
    seen, forward = [], model.decoder._backend.forward

    def checked(chunks):
        found = forward(chunks)
        for chunk, own in zip(chunks, found.split([c.num_logits for c in chunks]), strict=True):
            ids = chunk.key.tokens[: chunk.start] + chunk.tokens
            seen.append((chunk, ids, own.cpu().clone()))
        return found

    def check():
        for sequence in {chunk.key for chunk, _, _ in seen}:
            expected = stock(torch.tensor([sequence.tokens]), use_cache=False).logits[0]
            for chunk, ids, found in seen:
                if chunk.key is sequence:
                    for position, row in enumerate(found, chunk.end - chunk.num_logits):
                        if ids[: position + 1] == sequence.tokens[: position + 1]:
                            assert (row - expected[position]).abs().max() < 1e-3
        return [chunk for chunk, _, _ in seen]

    monkeypatch.setattr(model.decoder._backend, "forward", checked)
    return check


def check_chat_and_preemption(folder, monkeypatch, **settings):
    model = local.load(folder, prefill_tokens=24, **settings)
    assert model.decoder.name.startswith("batched")
    rules, scheduler = model.decoder._backend.rules, model.decoder._scheduler
    check, prompt = check_every_logit(model, load_stock(folder), monkeypatch), tokens_of(140, 0)
    (first,) = local.run(model, REQUEST | {"prompt": prompt})
    turns = [prompt[:-5] + tokens_of(20, 1), prompt + first.ids + tokens_of(9, 2), tokens_of(9, 3)]
    results = local.run(model, *(REQUEST | {"prompt": each} for each in turns))
    assert [result.record["cached_tokens"] for result in results] == [4 * PAGE, 5 * PAGE, 0]

    scheduler.recent = RecentPages(rules.__class__(recent_pages=5, window=rules.window))
    prompts = [tokens_of(length, length) for length in (30, 29, 28, 27, 100)]
    results = local.run(model, *(REQUEST | {"prompt": each} for each in prompts))
    assert [len(result.ids) for result in results] == [40] * 5
    starts = [(chunk.key, chunk.start) for chunk in check()]
    assert len(starts) > len(set(starts))  # some were preempted, and computed again
    assert (model.decoder.proposals_accepted > 0) == bool(rules.window)
    assert model.decoder.page_use[0] == 0


@pytest.mark.parametrize(("architecture", "options"), HYBRIDS[::2] + WINDOWED)
def test_logits_are_stock_after_a_prefix_hit_and_after_preemption(
    tmp_path, architecture, options, monkeypatch
):
    check_chat_and_preemption(save_model(tmp_path, architecture, **options), monkeypatch)


def test_so_they_are_with_plain_torch(model_folder, monkeypatch):
    use_tensor_cache(monkeypatch)
    check_chat_and_preemption(model_folder("gemma4"), monkeypatch)


def test_a_state_that_went_to_nan_leaves_nothing_behind(model_folder):
    model = local.load(model_folder("qwen3_5"))
    request = REQUEST | {"prompt": tokens_of(20, 0), "logprobs": True}
    (before,) = local.run(model, request)
    for states in model.decoder._backend._recurrence.states:
        states[1:] = torch.nan
    model.decoder._scheduler.recent = RecentPages(model.decoder._backend.rules)
    assert local.run(model, request)[0].logprobs == before.logprobs


def test_states_keep_to_the_budget():
    backend = Batched(random_model("qwen3_5", 301), hardware(cache_mb=0.25), 32 * 2048)
    used = sum(states.nbytes for states in backend._recurrence.states)
    assert 0.9 * 2**18 < used + backend.pages * page_bytes(2, 32) <= 2**18


def test_a_scan_that_differs_sends_the_model_to_plain(model_folder, monkeypatch, caplog):
    scan = recurrent.Recurrence._scan
    monkeypatch.setattr(recurrent.Recurrence, "_scan", lambda *a, corrects: scan(*a, False))
    assert local.load(model_folder("qwen3_5")).decoder.name == "plain"
    assert "logits in a batch are off" in caplog.text
    assert "--upstream" in caplog.text


def test_another_kind_of_recurrent_layer_is_refused():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
    sizes |= {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("jamba", **sizes))
    unpacked = hardware()
    unpacked.is_cpu = False  # on a CPU it fails even sooner, since it reads its layers' weights
    with pytest.raises(Unsupported, match="neither gated delta nets nor Mamba 2"):
        Batched(model.eval().requires_grad_(False), unpacked, 4096)


# The published models' windows, and their proportions of layers and of key heads.
FIVE_TO_ONE = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
}
FIVE_TO_ONE |= {"num_kv_shared_layers": 0}
LARGE_GEMMA = {"num_key_value_heads": 4, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
SHAPES = {
    "gpt-oss": ("gpt_oss", {"sliding_window": 128}),
    "Gemma 4 E4B": ("gemma4", FIVE_TO_ONE | {"sliding_window": 512}),
    "Gemma 4 31B": ("gemma4", FIVE_TO_ONE | LARGE_GEMMA | {"sliding_window": 1024}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_32000_tokens_fit_in_60_percent_of_what_whole_layers_would_take(name, tmp_path):
    architecture, options = SHAPES[name]
    options = options | {"head_dim": 32, "max_position_embeddings": 131072}
    options |= {"global_head_dim": 64} if architecture == "gemma4" else {}
    folder = save_model(tmp_path, architecture, **options)
    shapes = local.load(folder, cache_mb=1).decoder._backend.cache._shapes
    budget = 0.6 * 1000 * sum(page_bytes(shape.kv_heads, shape.head_dim) for shape in shapes)
    model = local.load(folder, cache_mb=budget / 2**20, max_batch=128)
    assert model.context >= 32_000
    layers = model.decoder._backend.cache._layers
    assert sum(keys.nbytes + values.nbytes for keys, values in layers) <= budget
