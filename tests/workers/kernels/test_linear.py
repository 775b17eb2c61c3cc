"""The linear kernel against the plain torch version."""

import numpy as np
import pytest
import torch

from tokenwire_workers.kernels.cpu.linear import linear, pack, padded, unpack_rows
from tokenwire_workers.kernels.cpu.thread_pool import ThreadPool

THREAD_POOL = ThreadPool(3)


def multiply(x, panels, outputs, work=10**9):
    out = np.full((len(x), padded(outputs)), np.nan, np.float32)
    THREAD_POOL.run(work, linear, x.numpy(), panels, out, False)
    return torch.from_numpy(out[:, :outputs])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, 1), (7, 33, 50), (3, 100, 40), (203, 64, 1000), (2, 40, 500), (50, 9000, 70)],
)
def test_linear(dtype, rows, inputs, outputs):
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs).to(dtype), torch.randn(rows, inputs)
    panels = pack(weight)
    together = multiply(x, panels, outputs)
    torch.testing.assert_close(
        together, x @ weight.float().T, atol=1e-4 * max(1, inputs / 300), rtol=1e-5
    )
    assert torch.equal(together[-1:], multiply(x[-1:], panels, outputs, work=0))
    assert torch.equal(unpack_rows(panels, np.arange(outputs)), weight.float())
