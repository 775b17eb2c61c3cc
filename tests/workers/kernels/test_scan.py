"""Each kernel for recurrent layers against the plain torch version."""

import pytest
import torch

from tests.support.scan import plain_scan
from tests.support.triton import DEVICE, needs_triton
from tokenwire_workers.kernels.cpu.compiler import PANEL
from tokenwire_workers.kernels.cpu.scan import scan
from tokenwire_workers.kernels.cpu.thread_pool import ThreadPool

# A new sequence, one that stays in its page, one that leaves a shared page, and padding.
SPANS = torch.tensor([[0, 7, 0, 4], [7, 1, 2, 2], [8, 3, 1, 3], [0, 0, 0, 0]])


def numba_scan(spans, inputs, corrects, states, out):
    panels = states.unflatten(2, (inputs[0].shape[2], -1, PANEL)).transpose(2, 3)
    laid_out = panels.flatten(2).contiguous()
    arrays = tuple(each.numpy() for each in inputs)
    ThreadPool(2).run(10**9, scan, spans.numpy(), arrays, corrects, laid_out.numpy(), out.numpy())
    panels.copy_(laid_out.view(panels.shape))


def triton_scan(spans, inputs, corrects, states, out):
    from tokenwire_workers.kernels.cuda.scan import scan

    results = [states.to(DEVICE), out.to(DEVICE)]
    scan(spans.to(DEVICE), [each.to(DEVICE) for each in inputs], corrects, *results)
    states[:], out[:] = (each.cpu() for each in results)


@pytest.mark.parametrize("corrects", [False, True])
@pytest.mark.parametrize("kernel", [numba_scan, pytest.param(triton_scan, marks=needs_triton)])
def test_a_scan_equals_plain_torch(kernel, corrects):
    torch.manual_seed(0)
    rows, heads, depth, width = 12, 4, 12, 64
    q, k = torch.randn(2, rows, 2, depth) / depth**0.5
    inputs = [q, k, torch.randn(rows, heads, width), *torch.rand(2, rows, heads)]
    states = torch.randn(5, heads, depth * width)
    states[0], states[3:] = 0, torch.nan
    found, expected = ([states.clone(), torch.zeros(rows, heads, width)] for _ in range(2))
    kernel(SPANS, inputs, corrects, *found)
    plain_scan(SPANS, inputs, corrects, *expected)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
