"""Each family on the whole CUDA path, graphs included, against transformers."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.support import local
from tests.support.mixed_run import compare_with_stock, load_on_the_fast_path
from tests.support.models import load_stock, save_model
from tests.support.vision import claim_for, picture, save_seeing_model, stock_processor, stock_reply

UNIT = 20  # tokens: prompts have up to three times as many
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 70}
LONGROPE |= {"short_factor": [1.5] * 6, "long_factor": [6.0] * 6}
FAMILIES = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {},
    "gpt_oss": {},
    "gemma4": {},
    "qwen3_5": {},
    "nemotron3": {},
    "granite4": {"layer_types": ["mamba", "attention"]},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 70},
}
WITH_WINDOWS_OR_STATES = {"gpt_oss", "gemma4", "qwen3_5", "nemotron3", "granite4"}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_in_float32_equal_transformers(device, family, tmp_path):
    folder = save_model(tmp_path, family, **FAMILIES[family])
    found = compare_with_stock(folder, device, "float32", UNIT)
    assert bool(found["second_pool_pages"]) == (family in WITH_WINDOWS_OR_STATES)


@pytest.mark.parametrize(("family", "dtype"), [("qwen3", "float16"), ("qwen3_5_moe", "auto")])
def test_logits_in_16_bits_are_as_near_to_float32_as_transformers(
    device, family, dtype, model_folder
):
    compare_with_stock(model_folder(family), device, dtype, UNIT)


# Idefics3's decoder is a Llama, whose layers are fused. Qwen3-VL's images shift later positions.
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_reply_about_an_image_equals_transformers(device, family, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    folder, chat = save_seeing_model(tmp_path, family), [("user", "See", picture(0), "What is it?")]
    stock = load_stock(folder, AutoModelForImageTextToText)
    stock.generation_config.eos_token_id = None
    _, ids, logits = stock_reply(stock, stock_processor(folder, family), chat, 6)
    model = load_on_the_fast_path(folder, device, dtype="float32", prefill_tokens=10)
    (result,) = local.finish(model, model.prepare(claim_for(chat)))
    assert result.ids == ids
    assert result.logprobs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-3)
