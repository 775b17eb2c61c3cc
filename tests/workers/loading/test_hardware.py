"""What a worker says when its model doesn't fit, or its GPU isn't there."""

import json
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.support import local
from tests.support.models import save_model
from tokenwire.errors import SetupError
from tokenwire.settings import HardwareSettings
from tokenwire_workers.backends import choice
from tokenwire_workers.loading import hardware
from tokenwire_workers.loading.checkpoint import Checkpoint
from tokenwire_workers.loading.metadata import ModelMetadata


def test_a_model_that_is_too_large_is_refused_before_its_weights_are_read(tmp_path):
    folder, config = save_model(tmp_path), tmp_path / "config.json"
    (tmp_path / "model.safetensors").unlink()
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 10**11}))
    with pytest.raises(
        SetupError, match=r"doesn't fit: its weights need 115200\.0 GB, and cpu has"
    ):
        Checkpoint(
            ModelMetadata(folder), hardware.Hardware(HardwareSettings(_env_file=None, device="cpu"))
        )


def test_a_mac_is_held_to_its_whole_memory_and_not_to_what_is_free(monkeypatch):
    mac = hardware.Hardware(HardwareSettings(_env_file=None, device="cpu"))
    total = psutil.virtual_memory().total
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform="darwin"))
    mac.check_room(total)
    with pytest.raises(SetupError, match="doesn't fit"):
        mac.check_room(total + 1)


def test_splitting_the_context_is_refused_without_cuda():
    with pytest.raises(
        SetupError, match="TOKENWIRE_SPLIT_CONTEXT is for CUDA, and the device is cpu"
    ):
        hardware.Hardware(HardwareSettings(_env_file=None, device="cpu", split_context=True))


def test_splitting_the_context_is_refused_by_what_does_not_use_the_kernel(
    model_folder, monkeypatch
):
    class WithSplitting(hardware.Hardware):
        def __init__(self, settings):
            super().__init__(settings)
            self.split_context = True

    monkeypatch.setattr(hardware, "Hardware", WithSplitting)
    for folder, backend in [(model_folder(), "plain"), (model_folder("mamba"), "auto")]:
        with pytest.raises(SetupError, match=r"TOKENWIRE_SPLIT_CONTEXT .* runs on the plain one"):
            local.load(folder, backend=backend)
    with pytest.raises(SetupError, match=r"TOKENWIRE_SPLIT_CONTEXT .* diffusion"):
        local.load(model_folder(), diffusion="full", mask_id=3)


def test_memory_that_runs_out_at_start_up_is_one_line(model_folder, monkeypatch):
    monkeypatch.setattr(choice, "Fused", lambda *_: torch.empty(2**58))
    with pytest.raises(SetupError, match=r"doesn't fit: cpu ran out of memory; .*--upstream"):
        local.load(model_folder())


@pytest.mark.parametrize(
    ("built_for", "driver", "cause"),
    [
        (None, "580.65.06", "was built without CUDA"),
        ("13.0", None, "no NVIDIA driver is loaded"),
        ("13.0", "550.54.15", "needs driver 580 or newer, and this is 550"),
        ("13.0", "580.65.06", "finds no GPU"),
    ],
)
def test_a_missing_gpu_is_explained(tmp_path, monkeypatch, caplog, built_for, driver, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(hardware, "_DRIVER", tmp_path / "version")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if driver:
        (tmp_path / "version").write_text(
            f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}"
        )
    with pytest.raises(SetupError, match=f"got 'cuda': .*{cause}"):
        hardware.Hardware(HardwareSettings(_env_file=None, device="cuda"))
    assert hardware.Hardware(HardwareSettings(_env_file=None)).is_cpu
    assert (cause in caplog.text) == bool(driver)
