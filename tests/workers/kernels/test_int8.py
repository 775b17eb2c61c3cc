"""The int8 format and its tile, with each kind of instructions."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tokenwire_workers.kernels.cpu.compiler import FEATURES, PANEL
from tokenwire_workers.kernels.cpu.int8 import BLOCK, count_blocks, quantise_row
from tokenwire_workers.kernels.cpu.linear import empty_panels, linear, pack, padded, read_output
from tokenwire_workers.kernels.cpu.thread_pool import ThreadPool

THREAD_POOL = ThreadPool(3)


def quantised(weight):
    """Its panels, and the weight that they stand for."""
    panels = pack(weight, empty_panels(weight, len(weight), int8=True))
    rows = np.empty(weight.shape, np.float32)
    for output, row in enumerate(rows):
        read_output(panels[output // PANEL], output % PANEL, row)
    return panels, torch.from_numpy(rows)


def multiply(x, panels, outputs):
    width = count_blocks(x.shape[1]) * BLOCK
    rows = np.pad(x.numpy(), ((0, 0), (0, width + 1 - x.shape[1])))
    for row in rows:
        quantise_row(row, width)
    out = np.full((len(x), padded(outputs)), np.nan, np.float32)
    THREAD_POOL.run(10**9, linear, rows, panels, out, False)
    return torch.from_numpy(out[:, :outputs])


def check_products():
    for inputs, outputs in [(1, 1), (33, 50), (200, 700)]:
        weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(30, inputs)
        panels, rounded = quantised(weight)
        together = multiply(x, panels, outputs)
        torch.testing.assert_close(together, x @ rounded.T, atol=3e-4 * inputs**0.5, rtol=0)
        for rows in range(1, 10):
            assert torch.equal(multiply(x[-rows:], panels, outputs), together[-rows:])
    # The largest sums that a block can have.
    extreme = multiply(-torch.ones(1, 640), quantised(torch.ones(1, 640))[0], 1)
    assert extreme.item() == pytest.approx(-640, rel=4e-3)


def test_products_equal_those_of_the_rounded_weights_whatever_the_batch():
    check_products()


@pytest.mark.parametrize(
    "features", ["+avx2,+fma,+avxvnni", "+avx2,+fma", ""], ids=["avx-vnni", "avx2", "portable"]
)
@pytest.mark.process
def test_products_with_fewer_instructions(features):
    if not {"+avx2", *filter(None, features.split(","))} <= set(FEATURES):
        pytest.skip("needs a processor with these instructions, and more to hide")
    code = f"from {__name__} import *; torch.manual_seed(0); check_products()"
    hidden = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", code], env=os.environ | hidden, check=True)


@pytest.mark.process
def test_no_instruction_is_asked_for_that_numba_has_switched_off():
    code = "from tokenwire_workers.kernels.cpu.compiler import FEATURES; print(*FEATURES)"
    variables = {name: value for name, value in os.environ.items() if "NUMBA_CPU" not in name}
    features = subprocess.check_output(
        [sys.executable, "-c", code], env=variables | {"NUMBA_ENABLE_AVX": "0"}, text=True
    )
    assert "+avx" not in features


def test_a_weight_is_within_half_a_step_of_its_own_block_at_any_size():
    sizes = torch.tensor([0, 1e-20, 1e-6, 1, 1e6]).repeat_interleave(BLOCK)
    weight = torch.randn(300, len(sizes)) * sizes
    errors = (quantised(weight)[1] - weight).abs().view(300, -1, BLOCK).amax(-1)
    assert (errors <= weight.abs().view(300, -1, BLOCK).amax(-1) / 252).all()


def test_an_outlier_leaves_the_other_activations_some_precision():
    weight, x = torch.randn(64, 576), torch.randn(1, 576)
    weight[:, 7], x[0, 7] = 0, 1000
    panels, rounded = quantised(weight)
    expected = x @ rounded.T
    assert (multiply(x, panels, 64) - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(value):
    x = torch.randn(3, 40)
    x[1, 3], x[2] = value, 0
    first, spoilt, zero = multiply(x, quantised(torch.randn(5, 40))[0], 5)
    assert first.isfinite().all() and spoilt.isnan().all() and not zero.any()
