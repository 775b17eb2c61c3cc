"""What a worker tries on its GPU when it starts, and how each of those steps aside."""

import re
import time

import pytest
import torch
from transformers.integrations import moe

from benchmarks.gpu_check.serving import SLOW_PATH
from tests.support import local
from tests.support.mixed_run import fallbacks, load_on_the_fast_path
from tests.support.models import reference
from tests.support.pretended_gpu import FREE_BYTES, WAITED, as_one_launch, attend
from tokenwire.errors import SetupError
from tokenwire.settings import HardwareSettings
from tokenwire_workers import sampling
from tokenwire_workers.backends import graphs
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.loading import hardware

KERNELS = "tokenwire_workers.kernels.cuda"
SMALL = {"dtype": "float32", "max_batch": 4, "max_context": 64, "prefill_tokens": 16}


def start(folder, device, **settings):
    """The model, and the warnings that it gave."""
    with fallbacks() as warned:
        model = local.load(folder, device=device, **SMALL | settings)
    assert all(map(SLOW_PATH.search, warned())), "gpu-check would not know it in a worker's log"
    return model, warned()


def check_replies(model, folder):
    prompts = [[9] * 3, list(range(3, 43))]
    greedy = {"temperature": 0, "logprobs": True, "max_tokens": 5}
    results = local.run(model, *(greedy | {"prompt": prompt} for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        assert result.logprobs == pytest.approx(reference(folder, prompt, 5)[1], abs=1e-3)


def captured(model):
    return sorted(bucket.rows for bucket in model.decoder._backend._graphs)


@pytest.fixture
def spoil_run(monkeypatch):
    """Has a function see each pass's batch and logits, and return other logits."""

    def spoil(change, run=Batched.run):
        monkeypatch.setattr(Batched, "run", lambda b, batch, *r: change(batch, run(b, batch, *r)))

    return spoil


@pytest.mark.parametrize("rows", [64, 16])
def test_a_bucket_that_waits_for_the_device_costs_only_itself(
    device, rows, model_folder, spoil_run
):
    spoil_run(lambda batch, out: out + (0 * out.sum().item() if len(batch.tokens) == rows else 0))
    model, (warning,) = start(model_folder(), device, max_batch=1)
    assert captured(model) == [each for each in graphs._ROWS if each <= 64 and each != rows]
    assert f"steps of [{rows}] rows" in warning
    assert WAITED in warning
    for prompt in ([9] * (rows - 5), [9] * 3):
        (result,) = local.run(model, {"prompt": prompt, "temperature": 0, "max_tokens": 4})
        assert result.ids == reference(model_folder(), prompt, 4)[0]


def test_a_wait_in_a_first_run_alone_costs_nothing(device, model_folder, spoil_run):
    tuned = {}

    def tune_once(batch, out):
        if len(batch.tokens) not in tuned:
            tuned[len(batch.tokens)] = out.sum().item()
        return out

    spoil_run(tune_once)
    assert start(model_folder(), device)[1] == []


def test_a_model_that_always_waits_runs_without_graphs(device, model_folder, spoil_run):
    spoil_run(lambda batch, out: out + 0 * out.sum().item())
    model, (warning,) = start(model_folder(), device)
    assert (model.decoder.name, captured(model)) == ("batched", [])
    assert warning.startswith("running without CUDA graphs")
    check_replies(model, model_folder())


@pytest.mark.parametrize("fault", ["padding is written to a real slot", "the context is lost"])
def test_the_graph_check_sees_padding_and_cached_context(
    pretended, fault, model_folder, monkeypatch
):
    def pad(bucket, layout, spare_slot, pad=graphs.Bucket.pad):
        if fault == "the context is lost":
            own = layout.pages[layout.blocks[:, 2]]
            return pad(bucket, layout._replace(pages=layout.pages * 0 + own[0]), spare_slot)
        return pad(bucket, layout, layout.pages[0] * 32)

    monkeypatch.setattr(graphs.Bucket, "pad", pad)
    model, (warning,) = start(model_folder(), pretended)
    assert "is off by" in warning
    assert model.decoder.name == "batched" or captured(model) == [1]  # which has no padding
    check_replies(model, model_folder())


def test_in_16_bits_the_graph_check_sees_one_wrong_sequence(pretended, model_folder, monkeypatch):
    def pad(bucket, layout, spare_slot, pad=graphs.Bucket.pad):
        rows = layout.logit_rows.copy()
        rows[-1] = rows[0]
        return pad(bucket, layout._replace(logit_rows=rows), spare_slot)

    monkeypatch.setattr(graphs.Bucket, "pad", pad)
    model, _ = start(model_folder(), pretended, dtype="auto")
    assert captured(model) == [1]  # which is checked with one sequence


@pytest.mark.parametrize(
    "settings",
    [
        {"cache_mb": 1, "max_batch": 1, "max_context": 1024},
        {"cache_mb": 1, "max_batch": 1, "max_context": 2},
        {"cache_mb": 0.03, "max_batch": 8, "max_context": 1024},  # two pages
    ],
)
def test_graphs_are_captured_whatever_the_cache_and_context(
    device, settings, model_folder, monkeypatch
):
    monkeypatch.setattr(graphs, "_ROWS", (1, 2, 1024, 1280))
    assert start(model_folder(), device, **settings)[1] == []


def test_a_hybrid_s_graphs_are_captured_with_the_fewest_states(device, model_folder):
    model, warned = start(model_folder("qwen3_5"), device, cache_mb=0.11, max_context=1024)
    assert (warned, model.decoder._backend.rules.recent_pages) == ([], 3)


def test_a_hybrid_whose_scan_is_wrong_runs_on_the_plain_back_end(
    pretended, model_folder, monkeypatch
):
    monkeypatch.setattr(f"{KERNELS}.scan.scan", lambda *_: None)
    model, (warning,) = start(model_folder("qwen3_5"), pretended)
    assert (model.decoder.name, "its logits in a batch are off" in warning) == ("plain", True)


def test_the_check_of_a_graph_stays_within_learned_positions(pretended, model_folder):
    assert start(model_folder("gpt2", n_positions=20), pretended, max_context=None)[1] == []


@pytest.mark.parametrize("rotate", [lambda *_: None, lambda *_: 1 / 0], ids=["wrong", "raises"])
def test_fused_layers_step_aside(pretended, rotate, model_folder, monkeypatch):
    monkeypatch.setattr(f"{KERNELS}.rotary.rotate", rotate)
    model, (warning,) = start(model_folder("qwen3"), pretended)
    assert warning.startswith("running without fused layers")
    assert model.decoder.name == "batched+graphs"
    check_replies(model, model_folder("qwen3"))


def test_fused_layers_hold_no_weight_twice(pretended, model_folder):
    layer = start(model_folder(), pretended)[0].decoder._backend._eager.model.model.layers[0]
    for merged, part in [("_qkv", layer.self_attn.v_proj), ("_gate_up", layer.mlp.up_proj)]:
        storage = getattr(layer.forward, merged).untyped_storage()
        assert storage.data_ptr() == part.weight.untyped_storage().data_ptr()


@pytest.mark.parametrize("options", [{"attention_bias": True}, {"mlp_bias": True}, {"hidden_act": "gelu"}])  # fmt: skip
def test_an_unusual_llama_keeps_its_stock_layers(pretended, options, model_folder):
    model, warned = start(model_folder(**options), pretended, cuda_graphs=False)
    assert warned == []
    check_replies(model, model_folder(**options))


@pytest.mark.parametrize(
    ("capability", "dtype", "product"),
    [((9, 0), "auto", "_grouped_mm"), ((8, 9), "auto", "bmm"), ((9, 0), "float16", "bmm")],
)
def test_experts_are_grouped_where_that_needs_no_wait(
    pretended, capability, dtype, product, model_folder, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(moe, "get_best_experts_implementation", lambda *_: "batched_mm")
    model = load_on_the_fast_path(model_folder("qwen3_moe"), pretended, **SMALL | {"dtype": dtype})
    for graph in model.decoder._backend._graphs.values():
        assert graph.operations.launches.count(f"{product}.default") == 2 * 2


def test_grouped_experts_step_aside(pretended, model_folder, monkeypatch):
    monkeypatch.setattr(moe, "get_best_experts_implementation", lambda *_: "batched_mm")
    monkeypatch.setattr(moe, "_grouped_mm", lambda *_, **__: 1 / 0)
    model, (warning,) = start(model_folder("qwen3_moe"), pretended, dtype="auto")
    assert warning.startswith("running without grouped experts")
    assert model.decoder.name == "batched+graphs"


def test_a_t4_is_warned_about(pretended, model_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    (warning,) = start(model_folder(), pretended, cuda_graphs=False)[1]
    assert "no tensor cores" in warning


@pytest.fixture
def kernel(pretended, monkeypatch):
    """Lists whether each launch was split. `slow` and `wrong` make it so when split or unsplit."""

    class Kernel(list):
        slow = wrong = None

        def __call__(self, q, keys, values, blocks, positions, pages, params, sinks, processors=0):
            self.append(bool(processors))
            if positions.tolist() == [63] and self[-1] == self.slow:  # the step that is timed
                time.sleep(0.02)
            out = attend(q, keys, values, blocks, positions, pages, params, sinks)
            return out * 1.1 if self[-1] == self.wrong else out

    monkeypatch.setattr(f"{KERNELS}.attention.attend", as_one_launch(kernel := Kernel()))
    return kernel


@pytest.mark.parametrize(
    ("setting", "slow", "is_split"),
    [(None, False, True), (None, True, False), (True, True, True), (False, False, False)],
)
def test_attention_is_split_if_that_is_quicker_or_asked_for(
    kernel, setting, slow, is_split, model_folder
):
    kernel.slow = slow
    assert start(model_folder(), "pretended", split_context=setting, cuda_graphs=False)[1] == []
    assert kernel[-1] == is_split


def test_split_attention_that_differs_steps_aside_or_is_refused(kernel, model_folder):
    kernel.slow, kernel.wrong = False, True
    _, (warning,) = start(model_folder(), "pretended", cuda_graphs=False)
    assert re.match("running without split attention, .* differs from unsplit by 10", warning)
    assert kernel[-1] is False
    with pytest.raises(SetupError, match=r"TOKENWIRE_SPLIT_CONTEXT .* differs from unsplit by"):
        start(model_folder(), "pretended", split_context=True)


def test_the_dry_run_is_of_the_largest_step(pretended, model_folder, spoil_run, monkeypatch):
    steps, sorted_widths, cutoff = [], [], sampling._cutoff
    spoil_run(lambda batch, out: steps.append((len(batch.tokens), len(out))) or out)
    monkeypatch.setattr(sampling, "_cutoff", lambda *a: sorted_widths.append((len(a[0]), a[3])) or cutoff(*a))  # fmt: skip
    monkeypatch.setattr(sampling, "_CANDIDATES", 100)  # fewer than its vocabulary
    start(model_folder(), pretended, cuda_graphs=False, max_context=300, prefill_tokens=100)
    assert max(steps) == (4 * 100 + 3, 128 + 3)
    assert sorted_widths[:2] == [(4, 100), (4, 269 + 256)]


@pytest.mark.parametrize(("step_share", "cache_share"), [(0.01, 0.8), (0.25, 0.5)])
def test_the_cache_leaves_twice_what_the_dry_run_took(
    pretended, step_share, cache_share, monkeypatch
):
    gpu, reserved = hardware.Hardware(HardwareSettings(_env_file=None, device=pretended)), [7]
    for name in ("memory_reserved", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda device: reserved[-1])
    gpu.keep_room_for(lambda: reserved.append(7 + int(step_share * FREE_BYTES)))
    assert gpu.cache_budget() == int(cache_share * FREE_BYTES)


def test_a_model_whose_largest_step_does_not_fit_is_refused(pretended, model_folder, spoil_run):
    def run_out(batch, out):
        if len(batch.tokens) == 4 * 16 + 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return out

    spoil_run(run_out)
    with pytest.raises(SetupError, match="no room for the largest step; lower TOKENWIRE_MAX_BATCH"):
        start(model_folder(), pretended)


def test_a_given_cache_that_leaves_too_little_is_warned_about(pretended, model_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: FREE_BYTES // 2 - 2**19)
    (warning,) = start(model_folder(), pretended, cache_mb=2, cuda_graphs=False)[1]
    assert warning.endswith("lower TOKENWIRE_CACHE_MB to 1")
