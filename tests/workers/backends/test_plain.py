"""The plain back end's memory budget, slots and chunks."""

import pytest
import torch
from transformers import LlamaForCausalLM

from tests.support import local
from tests.support.models import load_stock, reference
from tokenwire_workers.backends.plain import Plain
from tokenwire_workers.batch import PAGE
from tokenwire_workers.causal.scheduler import MAX_SCORED

PROMPT = [3 + 11 * i % 256 for i in range(100)]
GREEDY = {"temperature": 0, "logprobs": True, "max_tokens": 12}


@pytest.fixture
def chunks(monkeypatch):
    """Every chunk that the back end is given."""
    seen, forward = [], Plain.forward
    monkeypatch.setattr(Plain, "forward", lambda self, new: seen.extend(new) or forward(self, new))
    return seen


@pytest.mark.parametrize("architecture", ["qwen3_5", "lfm2"])
def test_a_prompt_is_computed_in_chunks(model_folder, architecture, chunks):
    folder = model_folder(architecture)
    model = local.load(folder, prefill_tokens=6, max_batch=None, backend="plain")
    assert (model.decoder.name, model.slots) == ("plain", 4)
    (result,) = local.run(model, GREEDY | {"prompt": PROMPT})
    assert max(len(chunk.tokens) for chunk in chunks) == 24  # four budgets, with no other stream
    ids, logprobs = reference(folder, PROMPT, 12)
    assert (result.ids, result.logprobs) == (ids, pytest.approx(logprobs, abs=1e-3))


def test_a_model_that_cannot_go_on_with_a_chunk_gets_its_prompt_whole(model_folder, chunks, monkeypatch):  # fmt: skip
    folder, forward = model_folder(), LlamaForCausalLM.forward
    ids, _ = reference(folder, PROMPT, 12)
    stock = load_stock(folder)(torch.tensor([PROMPT])).logits[0].log_softmax(-1)

    def forgetful(self, input_ids, cache=None, use_cache=True, logits_to_keep=0):
        cache = cache if input_ids.shape[1] == 1 else None
        return forward(self, input_ids, cache=cache, use_cache=True, logits_to_keep=logits_to_keep)

    monkeypatch.setattr(LlamaForCausalLM, "forward", forgetful)
    model = local.load(folder, backend="plain", prefill_tokens=6)
    assert local.run(model, GREEDY | {"prompt": PROMPT})[0].ids == ids
    assert max(len(chunk.tokens) for chunk in chunks) == len(PROMPT)
    (scored,) = local.run(model, GREEDY | {"prompt": PROMPT, "echo": True})
    scores = [score["logprob"] for score in scored.events[1]["scores"][1:]]
    assert scores == pytest.approx(stock[range(99), PROMPT[1:]].tolist(), abs=1e-3)
    assert scored.ids == ids
    assert max(chunk.num_logits for chunk in chunks) <= MAX_SCORED


def test_its_caches_keep_to_the_budget_and_every_reply_is_whole(model_folder):
    token_bytes = 2 * 2 * 2 * 12 * 4  # layers, keys and values, heads, their size, float32
    budget = 8 * PAGE * token_bytes + 100
    model = local.load(model_folder(), backend="plain", cache_mb=budget / 2**20)
    assert model.context == 8 * PAGE
    backend, held = model.decoder._backend, []

    def count_held(*_):
        caches = [cache for cache, _ in backend._states.values()]
        held.append(sum(2 * layer.keys.nbytes for cache in caches for layer in cache.layers))

    backend.model.register_forward_hook(count_held)
    prompts = [PROMPT[start : start + 60] for start in range(5)]
    results = local.run(model, *(GREEDY | {"prompt": each, "max_tokens": 12} for each in prompts))
    assert budget / 2 < max(held) <= budget
    assert [each.ids for each in results] == [reference(model_folder(), p, 12)[0] for p in prompts]
    assert not backend._states
