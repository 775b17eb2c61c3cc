"""How many rows the batched back end lets drafts fill a step to."""

import pytest

from tests.support.models import random_model
from tokenwire.settings import HardwareSettings
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.graphs import Graphed
from tokenwire_workers.loading.hardware import Hardware


def batched(architecture, device="cpu"):
    hardware = Hardware(HardwareSettings(_env_file=None, device=device, threads=1))
    return Batched(random_model(architecture, 300), hardware, 64)


def test_a_model_with_experts_takes_fewer_drafts():
    assert batched("qwen3_moe").rules.draft_rows < batched("qwen3").rules.draft_rows


@pytest.mark.gpu
def test_drafts_never_outgrow_a_graph_s_logits():
    assert Graphed(batched("llama", "cuda"), max_batch=3, context=64).rules.draft_rows == 3
