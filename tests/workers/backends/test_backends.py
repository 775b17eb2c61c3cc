"""Back ends against the stock model."""

import numpy as np
import pytest
import torch

from tests.support import local
from tests.support.caches import use_tensor_cache
from tests.support.models import load_stock, random_model, reference, save_model
from tests.support.tools import fetched
from tokenwire.errors import SetupError
from tokenwire.settings import DEFAULT_MODEL, HardwareSettings
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.fused import Fused
from tokenwire_workers.backends.graphs import Bucket
from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.backends.kv_cache import Batch, CpuCache
from tokenwire_workers.batch import PAGE, Chunk, lay_out
from tokenwire_workers.kernels.cpu.kv_pages import page_bytes
from tokenwire_workers.loading.checkpoint import Checkpoint
from tokenwire_workers.loading.hardware import Hardware
from tokenwire_workers.loading.metadata import ModelMetadata

VOCABULARY = 301
ODD = {
    "hidden_size": 70,
    "intermediate_size": 101,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}


def hardware(threads=2, **settings):
    settings |= {"device": "cpu", "threads": threads, "max_batch": 8}
    return Hardware(HardwareSettings(_env_file=None, **settings))


def tokens_of(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, length).tolist()


def logits_in_pieces(backend, tokens, cuts, beside=None):
    """Logits at every position, computed piece by piece, perhaps next to another prompt."""
    pages, found = list(range(len(tokens) // PAGE, -1, -1)), []
    others = [Chunk(1, beside, 0, [20, 21], 1)] if beside else []
    for start, end in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        logits = backend.forward([*others, Chunk(0, tokens[start:end], start, pages, end - start)])
        found.append(logits[len(others) :].clone())
    return torch.cat(found)


@pytest.mark.parametrize(
    ("architecture", "dtype", "options"),
    [
        ("llama", torch.float32, ODD | {"attention_bias": True, "rope_parameters": LLAMA3}),
        ("llama", torch.bfloat16, {"tie_word_embeddings": True, "hidden_size": 256}),
        ("mistral", torch.bfloat16, ODD),
        ("qwen2", torch.float32, ODD | WINDOWED | {"rope_parameters": YARN}),
        ("qwen3", torch.float16, ODD | {"head_dim": 46}),
    ],
)
def test_fused_logits_equal_stock_float32(architecture, dtype, options, tmp_path):
    random_model(architecture, VOCABULARY, **options).to(dtype).save_pretrained(tmp_path)
    stock, tokens = load_stock(str(tmp_path)), tokens_of(3 * PAGE + 5)
    expected = stock(torch.tensor([tokens])).logits[0]
    fused = Fused(type(stock).from_pretrained(tmp_path).requires_grad_(False), hardware(), 4096)
    found = logits_in_pieces(fused, tokens, [1, PAGE, PAGE + 1, 90])
    assert expected.std() > 1
    assert (found - expected).abs().max() < 1e-3


def test_fused_logits_equal_stock_float32_on_real_weights():
    checkpoint = Checkpoint(ModelMetadata(fetched(DEFAULT_MODEL)))
    encode = checkpoint.metadata.tokenizer.encode
    tokens = encode("The tide came in, and the boats rose with it. " * 7)
    expected = load_stock(DEFAULT_MODEL)(torch.tensor([tokens])).logits[0]
    found = logits_in_pieces(Fused(checkpoint.take_model(), hardware(), 4096), tokens, [40, 41])
    assert (found - expected).abs().max() < 1e-3


@pytest.mark.parametrize("quantize", ["off", "int8"])
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_fused_logits_are_bit_identical_whatever_the_batch_chunks_or_threads(
    architecture, quantize
):
    model, tokens = random_model(architecture, VOCABULARY, hidden_size=256), tokens_of(150)
    whole = logits_in_pieces(Fused(model, hardware(1, quantize=quantize), 4096), tokens, [])
    fused = Fused(model, hardware(3, quantize=quantize), 4096)
    for cuts in (list(range(1, 150)), [7, 64, 65, 149]):
        assert torch.equal(logits_in_pieces(fused, tokens, cuts, beside=tokens_of(45, 1)), whole)
    assert torch.equal(logits_in_pieces(fused, tokens, [1, 3, 6, 10, 15, 21, 28, 36]), whole)


def test_a_seeded_reply_is_exactly_the_same_cached_batched_or_preempted(model_folder):
    request = {"max_tokens": 60, "seed": 5, "top_p": 0.9, "ignore_eos": True}
    request |= {"prompt": [token % 256 for token in tokens_of(100)], "logprobs": True}
    model = local.load(model_folder())
    (first,), (again,) = local.run(model, request), local.run(model, request)
    assert (first.record["cached_tokens"], again.record["cached_tokens"]) == (0, 3 * PAGE)

    twelve_pages = 12 * 2 * page_bytes(kv_heads=2, head_dim=12) / 2**20  # for its two layers
    cramped = local.load(model_folder(), cache_mb=twelve_pages, prefill_tokens=7)
    others = [request | {"prompt": [seed] * 40, "seed": seed} for seed in range(3, 7)]
    assert cramped.decoder.page_use[1] < 2 * 4 + 5
    *neighbours, pressed = local.run(cramped, *others, request)
    assert [each.finish for each in neighbours] == ["max_length"] * 4
    assert (first.ids, first.logprobs) == (again.ids, again.logprobs)
    assert (first.ids, first.logprobs) == (pressed.ids, pressed.logprobs)
    assert cramped.decoder.page_use[0] == 0


@pytest.mark.parametrize("quantize", ["off", "int8"])
def test_a_request_that_went_to_nan_leaves_nothing_behind(quantize):
    model = random_model("llama", VOCABULARY, **ODD)
    model.model.embed_tokens.weight[7] = torch.nan
    fused = Fused(model, hardware(quantize=quantize), 4096)
    assert logits_in_pieces(fused, [7] * 9, []).isnan().all()
    assert logits_in_pieces(fused, [8] * 5, []).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "mix",
    [lambda out: out.cumsum(1), lambda out: out + 4 * out.roll(1, 1)],
    ids=["all earlier ones", "the one before, which spoils only a chunk's first row"],
)
def test_a_model_that_mixes_tokens_outside_attention_is_found_out(mix, dtype, monkeypatch):
    model, device = random_model("llama", VOCABULARY), hardware()
    model.model.layers[-1].mlp.register_forward_hook(lambda _, __, out: mix(out))
    if dtype != torch.float32:
        use_tensor_cache(monkeypatch)
        device.is_cpu, device.dtype = False, dtype
    with pytest.raises(Unsupported, match="logits in a batch are off"):
        Batched(model, device, 4096)


@pytest.mark.parametrize("fault", ["window", "page"])
def test_a_kernel_that_is_wrong_only_past_a_window_or_a_page_is_found_out(fault, monkeypatch):
    model, attend = random_model("gemma2", VOCABULARY, sliding_window=512), CpuCache.attend

    def wrong(self, layer, states, params):
        window = params.window + bool(params.window) if fault == "window" else params.window or PAGE
        return attend(self, layer, states, params._replace(window=window))

    monkeypatch.setattr(CpuCache, "attend", wrong)
    with pytest.raises(Unsupported, match="logits in a batch are off"):
        Batched(model, hardware(), 4096)
    assert model.config.sliding_window == 512


def test_in_16_bits_the_check_allows_for_rounding_and_little_more(monkeypatch):
    use_tensor_cache(monkeypatch)
    half = hardware()
    half.is_cpu, half.dtype = False, torch.bfloat16
    model = Checkpoint(ModelMetadata(fetched(DEFAULT_MODEL))).take_model()
    model.model.layers = model.model.layers[:4]
    model.config.num_hidden_layers = 4
    backend = Batched(model, half, 4096)
    model.lm_head.register_forward_hook(lambda _, __, out: out * 1.1)
    with pytest.raises(Unsupported, match="logits in a batch are off"):
        backend.check()


def test_what_a_back_end_cannot_run_goes_to_the_next_or_is_refused(tmp_path, model_folder):
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    assert local.load(save_model(tmp_path / "a", rope_parameters=dynamic)).decoder.name == "plain"
    assert local.load(save_model(tmp_path / "b", hidden_act="gelu")).decoder.name == "batched"
    with pytest.raises(SetupError, match="the fused back end can't run"):
        local.load(model_folder("gpt2"), backend="fused")


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 44}
LONGROPE |= {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6}


@pytest.mark.parametrize(
    ("architecture", "options", "backend"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 44}, "auto"),
        ("llama", {"sliding_window": 20}, "fused"),  # a field that Llama doesn't have
        ("llama", {"sliding_window": 20}, "batched"),
        ("gemma2", {"dtype": torch.bfloat16}, "auto"),
        ("mpt", {}, "auto"),
    ],
)
def test_unusual_configs_equal_an_uncached_forward(tmp_path, architecture, options, backend):
    folder, prompt = save_model(tmp_path, architecture, **options), list(range(3, 44))
    request = {"prompt": prompt, "max_tokens": 30, "logprobs": True, "ignore_eos": True, "seed": 0}
    (result,) = local.run(local.load(folder, backend=backend), request)
    assert len(result.ids) == (64 - 41 if architecture == "mpt" else 30)
    stock = load_stock(folder)
    for count, token in enumerate(result.ids):
        logits = stock(torch.tensor([prompt + result.ids[:count]]), use_cache=False).logits[0, -1]
        assert abs(result.logprobs[count] - logits.log_softmax(-1)[token]) < 1e-3


@pytest.mark.parametrize("backend", ["fused", "batched", "plain"])
def test_prompt_scores_equal_stock(model_folder, backend):
    prompt = [token % 256 for token in tokens_of(70)]
    logprobs = load_stock(model_folder())(torch.tensor([prompt])).logits[0].log_softmax(-1)
    model = local.load(model_folder(), backend=backend, prefill_tokens=8)
    request = {"prompt": prompt, "echo": True, "logprobs": True, "max_tokens": 0}
    local.run(model, request)  # leaves the prompt's pages in the cache
    (result,) = local.run(model, request)
    first, *scores = [score["logprob"] for score in result.events[1]["scores"]]
    assert (first, result.finish, result.ids) == (None, "max_length", [])
    assert scores == pytest.approx(logprobs[range(69), prompt[1:]].tolist(), abs=1e-3)


def test_the_accelerator_cache_and_graph_padding_on_the_cpu(monkeypatch):
    use_tensor_cache(monkeypatch)
    model, tokens = random_model("mistral", VOCABULARY), tokens_of(200)
    expected = model(torch.tensor([tokens])).logits[0]
    backend = Batched(model, hardware(), 4096)
    found = logits_in_pieces(backend, tokens, [150, 151], beside=tokens_of(45, 1))
    assert (found - expected).abs().max() < 1e-3

    chunks = [Chunk(0, tokens[190:], 190, list(range(6, -1, -1)), 1)]
    bucket, layout, cache = Bucket(16, 4, 5), lay_out(chunks, 128), backend.cache
    cache.begin(chunks)
    flat = torch.from_numpy(bucket.pad(layout, cache.spare_slot))
    cache.batch = Batch.over(flat, [*bucket.sizes, len(layout.pages)])
    assert (backend.run(cache.batch)[0] - expected[-1]).abs().max() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3", "mistral", "gemma2", "lfm2"])
def test_cuda_in_float32_equals_transformers(model_folder, architecture, graphs):
    folder = model_folder(architecture)
    settings = {"device": "cuda", "dtype": "float32", "cuda_graphs": graphs, "prefill_tokens": 24}
    model = local.load(folder, **settings)
    batched = "batched+graphs" if graphs else "batched"
    assert model.decoder.name == batched
    prompts = [[token % 256 + 3 for token in tokens_of(n, n)] for n in (130, 1, 31, 32, 70)]
    greedy = {"temperature": 0, "logprobs": True, "max_tokens": 40}
    results = local.run(model, *(greedy | {"prompt": prompt} for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        ids, logprobs = reference(folder, prompt, 40)
        assert result.ids == ids
        assert result.logprobs == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.gpu
def test_cuda_in_bfloat16_is_as_close_to_float32_as_the_stock_model(model_folder):
    folder, prompt = model_folder("llama", hidden_size=256), [t % 256 for t in tokens_of(300)]
    ids = torch.tensor([prompt])

    def scores(model):
        logits = model(ids.to(model.device)).logits[0].float().cpu()
        return logits.log_softmax(-1)[range(299), prompt[1:]]

    exact = scores(load_stock(folder))
    stock = scores(type(load_stock(folder)).from_pretrained(folder, dtype=torch.bfloat16).cuda())
    model = local.load(folder, device="cuda", prefill_tokens=2)
    assert Hardware(HardwareSettings(_env_file=None, device="cuda")).dtype == torch.bfloat16
    (result,) = local.run(
        model, {"prompt": prompt, "echo": True, "logprobs": True, "max_tokens": 0}
    )
    ours = torch.tensor([score["logprob"] for score in result.events[1]["scores"][1:]])
    assert (ours - exact).norm() < 1.5 * (stock - exact).norm()
