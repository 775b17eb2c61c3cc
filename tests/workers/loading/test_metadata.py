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


@pytest.mark.process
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


def edited(folder, **fields):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return ModelMetadata(str(folder))


def test_the_digest_changes_with_the_logits_and_with_nothing_else(tmp_path):
    digests = [ModelMetadata(save_model(tmp_path)).config_digest]
    harmless = {"transformers_version": "9", "use_cache": False, "attention_dropout": 0.1}
    harmless |= {"max_position_embeddings": 99, "_name_or_path": "elsewhere", "temperature": 0.3}
    assert edited(tmp_path, **harmless).config_digest == digests[0]
    for change in (
        {"rms_norm_eps": 0.01},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 5e5, "factor": 2.0}},
        {"max_position_embeddings": 64},
    ):
        digests.append(edited(tmp_path, **change).config_digest)
    assert len(set(digests)) == 5


def test_yarn_added_to_a_config_raises_its_context(tmp_path):
    save_model(tmp_path, "qwen3")
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    assert edited(tmp_path, rope_parameters=None, rope_scaling=yarn).context == 4096
    assert ModelMetadata(str(tmp_path), max_context=3000).context == 3000
    assert edited(tmp_path, max_position_embeddings=5000).context == 5000
