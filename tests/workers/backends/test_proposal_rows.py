"""How many rows the batched back end lets proposals fill a step to."""

import pytest

from tests.support.models import random_model
from tokenwire.settings import HardwareSettings
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.graphs import Graphed
from tokenwire_workers.loading.hardware import Hardware


def batched(architecture, device="cpu"):
    hardware = Hardware(HardwareSettings(_env_file=None, device=device, threads=1))
    return Batched(random_model(architecture, 300), hardware, 64)


def test_a_model_with_experts_takes_fewer_proposals():
    assert batched("qwen3_moe").rules.proposal_rows < batched("qwen3").rules.proposal_rows


@pytest.mark.gpu
def test_proposals_never_outgrow_a_graph_s_logits():
    assert Graphed(batched("llama", "cuda"), max_batch=3, context=64).rules.proposal_rows == 3
