"""A model's metadata, read without its weights."""

import json
import subprocess
import sys

import pytest

from tests.support.models import load_stock, save_model
from tokenwire.errors import SetupError
from tokenwire_workers.loading.checkpoint import Checkpoint
from tokenwire_workers.loading.metadata import ModelMetadata

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["numba"] = None
from tokenwire_workers.loading.metadata import ModelMetadata
metadata = ModelMetadata(sys.argv[1], 50)
print(metadata.context, metadata.tokenizer.decode(metadata.tokenizer.encode("tide")[-4:]))
"""


def test_it_needs_neither_weights_nor_torch(tmp_path):
    folder = save_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    command = [sys.executable, "-c", WITHOUT_TORCH, folder]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout == "50 tide\n", done.stderr
    with pytest.raises(SetupError, match=r"can't load model .*model\.safetensors"):
        Checkpoint(ModelMetadata(folder))


def test_with_no_generation_config_the_defaults_come_from_the_config_as_in_transformers(tmp_path):
    folder, config = save_model(tmp_path), tmp_path / "config.json"
    (tmp_path / "generation_config.json").unlink()
    stated = {"eos_token_id": [7, 9], "do_sample": True, "temperature": 0.6, "top_k": 11}
    config.write_text(json.dumps(json.loads(config.read_text()) | stated))
    metadata, stock = ModelMetadata(folder), load_stock(folder).generation_config
    assert metadata.eos_ids == {*stock.eos_token_id, metadata.tokenizer.eos_token_id} >= {7, 9}
    assert metadata.sampling_defaults["temperature"] == stock.temperature == 0.6
    assert metadata.sampling_defaults["top_k"] == stock.top_k == 11
