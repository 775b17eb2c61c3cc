"""Sinks, heads that differ by layer, shared keys, LongRoPE and experts on the batched back end."""

import gc
import weakref

import numpy as np
import pytest
import torch

from tests.support import local
from tests.support.caches import use_tensor_cache
from tests.support.models import HYBRIDS, load_stock, random_model, save_model
from tokenwire.settings import HardwareSettings
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.backends.kv_cache import TensorCache
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.kernels.cpu.kv_pages import page_bytes
from tokenwire_workers.loading.hardware import Hardware

SWITCH = 70
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": SWITCH}
LONGROPE |= {"short_factor": [1.5] * 6, "long_factor": [6.0] * 6}
PHI = {"rope_parameters": LONGROPE, "original_max_position_embeddings": SWITCH}
GEMMA_MOE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
GEMMA_MOE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA_MOE |= {"moe_intermediate_size": 24, "final_logit_softcapping": 8.0}
REQUEST = {"max_tokens": 8, "logprobs": True, "ignore_eos": True, "seed": 0}
FAMILIES = [
    ("gpt_oss", {}),
    ("gemma4", {}),
    ("gemma4", GEMMA_MOE),
    ("phi3", PHI),
    ("qwen3_moe", {}),
    *HYBRIDS,
]


def hardware(**settings):
    return Hardware(HardwareSettings(_env_file=None, device="cpu", threads=2, **settings))


def tokens_of(length, seed):
    return np.random.default_rng(seed).integers(3, 259, length).tolist()


def check_reply(stock, prompt, result):
    assert len(result.ids) == REQUEST["max_tokens"]
    for count, token in enumerate(result.ids):
        logits = stock(torch.tensor([prompt + result.ids[:count]]), use_cache=False).logits
        assert abs(result.logprobs[count] - logits[0, -1].log_softmax(-1)[token]) < 1e-3


@pytest.mark.parametrize("cache", ["numba", "torch"])
@pytest.mark.parametrize(("architecture", "options"), FAMILIES)
def test_logits_in_a_mixed_batch_equal_stock(architecture, options, cache, monkeypatch):
    if cache == "torch":
        use_tensor_cache(monkeypatch)
    model = random_model(architecture, 301, **options)
    model.set_attn_implementation("eager")
    # One is past LongRoPE's switch and one just short of it. All cross a page and the window of 20.
    cuts = [[0, 31, 33, 99, 100], [0, 1, 40, 69, SWITCH], [0, 32, 33, 34, 35]]
    sequences = [tokens_of(cut[-1], seed) for seed, cut in enumerate(cuts)]
    expected = [model(torch.tensor([each]), use_cache=False).logits[0] for each in sequences]
    backend, tables = Batched(model, hardware(), 4096), [[7, 0, 5, 2], [1, 8, 3], [6, 4]]
    for step in range(4):
        spans = [slice(*cut[step : step + 2]) for cut in cuts]
        chunks = [
            Chunk(i, tokens[span], span.start, tables[i], span.stop - span.start, len(tokens))
            for i, (tokens, span) in enumerate(zip(sequences, spans, strict=True))
        ]
        wanted = torch.cat([logits[span] for logits, span in zip(expected, spans, strict=True)])
        assert wanted.std() > 1
        assert (backend.forward(chunks) - wanted).abs().max() < 1e-3


@pytest.mark.parametrize(("architecture", "options"), FAMILIES[:4])
def test_replies_share_prefixes_and_equal_an_uncached_forward(tmp_path, architecture, options):
    folder = save_model(tmp_path, architecture, dtype=torch.bfloat16, **options)
    model, stock, prompt = (
        local.load(folder, prefill_tokens=9),
        load_stock(folder),
        tokens_of(90, 0),
    )
    assert model.decoder.name == "batched"
    local.run(model, REQUEST | {"prompt": prompt[:40]})
    # The second grows past LongRoPE's switch, and the third starts past it.
    prompts = [prompt[:45], prompt[:66], prompt]
    results = local.run(model, *(REQUEST | {"prompt": each} for each in prompts))
    assert [result.record["cached_tokens"] for result in results[:2]] == [PAGE, PAGE]
    results += local.run(model, REQUEST | {"prompt": prompt})
    assert results[-1].record["cached_tokens"] == 2 * PAGE
    for given, result in zip([*prompts, prompt], results, strict=True):
        check_reply(stock, given, result)


@pytest.mark.parametrize(
    ("architecture", "options", "backend"),
    [
        ("smollm3", {}, "batched"),
        ("glm4_moe", {}, "batched"),
        ("granite4", {}, "batched"),
        ("phi3", PHI, "plain"),
    ],
)
def test_other_families_equal_an_uncached_forward(tmp_path, architecture, options, backend):
    folder, prompt = save_model(tmp_path, architecture, **options), tokens_of(SWITCH - 3, 0)
    forced = {"backend": backend} if options is PHI else {}
    model = local.load(folder, prefill_tokens=9, **forced)
    assert model.decoder.name == backend
    check_reply(load_stock(folder), prompt, *local.run(model, REQUEST | {"prompt": prompt}))


def test_layers_that_share_keys_take_no_room():
    ten_pages = 10 * (page_bytes(2, 16) + page_bytes(2, 32)) / 2**20  # two of its four layers
    assert Batched(random_model("gemma4", 301), hardware(cache_mb=ten_pages), 4096).pages == 10


def test_a_back_end_that_is_given_up_frees_its_cache_for_the_next():
    cache = weakref.ref(Batched(random_model("llama", 301), hardware(), 4096).cache)
    gc.collect()
    assert cache() is None


@pytest.mark.parametrize("backend", ["batched", "plain"])
def test_experts_stay_in_their_stored_type(tmp_path, backend):
    folder = save_model(tmp_path, "qwen3_moe", dtype=torch.bfloat16)
    model = local.load(folder, backend=backend).decoder._backend.model
    assert all(parameter.ndim < 3 for parameter in model.parameters())
    experts = model.model.layers[0].mlp.experts
    assert {layer._panels.itemsize for layer in (*experts._up, *experts._down)} == {2}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel would work")
def test_where_the_cuda_kernel_fails_plain_torch_takes_its_place(caplog):
    with_gpu = hardware()
    with_gpu.is_cpu, with_gpu.device = False, type("Gpu", (str,), {"type": "cuda"})("cpu")
    with_gpu._free_memory = lambda: 2**24
    backend = Batched(random_model("gpt_oss", 301), with_gpu, 4096)
    assert (type(backend.cache), backend.can_be_captured) == (TensorCache, False)
    assert "Python.h" in caplog.text
    with pytest.raises(Unsupported, match=r"Python\.h"):
        Batched(random_model("qwen3_5", 301), with_gpu, 4096)
