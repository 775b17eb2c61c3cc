"""The rotary kernel against plain torch, and the real kernels in a whole layer."""

from contextlib import ExitStack

import pytest
import torch

from tests.support import pretended_gpu as pretended
from tests.support.models import random_model
from tests.support.triton import DEVICE, INTERPRETED, needs_triton
from tokenwire.settings import HardwareSettings
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.batch import Chunk
from tokenwire_workers.loading.hardware import Hardware

pytestmark = needs_triton


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "head_dim"), [(40, 128), (3, 20)])
def test_rotation_equals_plain_torch_and_leaves_the_values(heads, head_dim, normed, dtype):
    from tokenwire_workers.kernels.cuda.rotary import rotate

    found = torch.randn(3, heads + 2, head_dim, device=DEVICE, dtype=dtype)
    expected, angles = found.clone(), 9 * torch.rand(3, head_dim // 2, device=DEVICE).repeat(1, 2)
    norms = torch.randn(heads, head_dim, device=DEVICE, dtype=dtype) if normed else None
    others = (angles.cos().to(dtype), angles.sin().to(dtype), norms, 0.1)
    rotate(found[:, :heads], *others)
    pretended.rotate(expected[:, :heads], *others)
    torch.testing.assert_close(found, expected)


@pytest.fixture
def hardware(monkeypatch):
    """Each launch of a real kernel counts as one operation."""
    from tokenwire_workers.kernels.cuda import attention

    kernel_type = type(attention._attend)
    monkeypatch.setattr(kernel_type, "run", pretended.as_one_launch(kernel_type.run))
    options = {"_env_file": None, "dtype": "float32", "split_context": True, "cache_mb": 1}
    if not INTERPRETED:
        yield Hardware(HardwareSettings(device="cuda", **options))
        return
    with pretended.pretended_gpu(stand_ins={}):
        yield Hardware(HardwareSettings(device="pretended", **options))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_layer_is_14_operations_with_no_wait(family, hardware, monkeypatch):
    from tokenwire_workers.backends.fused_layers import fuse_layers

    monkeypatch.setattr(Batched, "check", lambda self: None)  # long under the interpreter
    model, tokens = random_model(family, 300), [5, 6, 7]
    expected = model(torch.tensor([tokens])).logits[0]
    backend = Batched(model, hardware, 64, lambda _: fuse_layers(model, ExitStack()))
    batch = backend.cache.begin([Chunk(0, tokens, 0, [0], 3)])
    operations, marks = pretended.Operations(pretended.refuse_to_wait), []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: marks.append(len(operations.launches)))
    with operations.watching():
        found = backend.run(batch)
    assert (found.cpu() - expected).abs().max() < 1e-3
    assert operations.launches[marks[0] : marks[1]] == [
        *("rms_norm.default", "mm.default", "run"),  # the last is the rotation
        *("index_copy_.default", "index_copy_.default", "new_zeros.default"),
        *("run", "run", "addmm_.default"),  # attention, and the merge that only splitting needs
        *("rms_norm.default", "mm.default", "silu.default", "mul_.Tensor", "addmm_.default"),
    ]
