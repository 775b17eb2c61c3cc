"""`--quantize int8`: how close it stays, what it keeps, and where it is refused."""

import gc
import weakref

import pytest
import torch

from tests.support import local
from tests.support.models import load_stock, random_model
from tests.support.tools import fetched
from tests.workers.backends.test_backends import (
    ODD,
    VOCABULARY,
    WINDOWED,
    hardware,
    logits_in_pieces,
    tokens_of,
)
from tokenwire.errors import SetupError
from tokenwire.settings import DEFAULT_MODEL, WorkerSettings
from tokenwire_workers.backends.fused import Fused
from tokenwire_workers.loading import hardware as hardware_module


@pytest.mark.parametrize(
    ("architecture", "dtype", "options"),
    [
        ("llama", torch.float32, ODD | {"attention_bias": True}),
        ("llama", torch.bfloat16, {"tie_word_embeddings": True, "hidden_size": 256}),
        ("llama", torch.float32, {"hidden_size": 8, "intermediate_size": 12}),
        ("qwen2", torch.float32, ODD | WINDOWED),
        ("qwen3", torch.float16, ODD | {"head_dim": 46}),
    ],
)
def test_logits_are_near_stock_float32(architecture, dtype, options):
    model, tokens = random_model(architecture, VOCABULARY, **options).to(dtype), tokens_of(101)
    found = logits_in_pieces(Fused(model, hardware(quantize="int8"), 4096), tokens, [1, 33, 90])
    expected = model.float()(torch.tensor([tokens])).logits[0]
    assert 1e-3 < (found - expected).norm() / expected.norm() < 0.06


def test_real_weights_stay_near_and_are_kept_once_at_half_the_size():
    stock = load_stock(fetched(DEFAULT_MODEL))
    tokens = list(range(1000, 1020)) + list(range(1000, 1020))
    expected = stock(torch.tensor([tokens])).logits[0].log_softmax(-1)
    fused, count = Fused(stock, hardware(quantize="int8"), 4096), stock.num_parameters()
    weights = [weakref.ref(each.untyped_storage()) for each in stock.parameters()]
    del stock
    gc.collect()
    assert not any(weight() is not None for weight in weights)
    layers, ends = fused._layers, fused._embedding_and_head
    panels = (layers.qkv, layers.out, layers.gate, layers.up, layers.down, ends.embedding)
    assert ends.head is ends.embedding and sum(each.nbytes for each in panels) < 1.07 * count
    found = logits_in_pieces(fused, tokens, [30]).log_softmax(-1)
    assert (expected.exp() * (expected - found)).sum(-1).mean() < 0.005


def test_it_is_off_by_default_and_part_of_the_fingerprint(model_folder):
    exact, first, second = (local.load(model_folder(), quantize=q) for q in ("off", "int8", "int8"))
    assert WorkerSettings(_env_file=None).quantize == "off"
    assert exact.fingerprint != first.fingerprint == second.fingerprint
    assert (exact.decoder.name, first.decoder.name) == ("fused", "fused+int8")


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("gpt2", {}, "needs the fused back end, which can't run .*: it is for Llama"),
        (
            "llama",
            {"backend": "batched"},
            "needs the fused back end, and TOKENWIRE_BACKEND is batched",
        ),
        ("llama", {"diffusion": "full", "mask_id": 1}, "is not for diffusion models"),
    ],
)
def test_where_it_cannot_be_honoured_it_is_refused(model_folder, architecture, settings, reason):
    with pytest.raises(SetupError, match=f"--quantize {reason}"):
        local.load(model_folder(architecture), quantize="int8", **settings)


def test_it_is_refused_off_a_cpu_and_with_an_upstream(monkeypatch):
    settings = WorkerSettings(_env_file=None, quantize="int8", upstream="http://127.0.0.1:1")
    with pytest.raises(SetupError, match="QUANTIZE has no effect with --upstream"):
        settings.check_upstream()
    monkeypatch.setattr(hardware_module, "_find_device", lambda *_: torch.device("mps"))
    with pytest.raises(SetupError, match="--quantize is for a CPU, and the device is mps"):
        hardware(quantize="int8")
