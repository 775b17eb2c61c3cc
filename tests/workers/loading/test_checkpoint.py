"""Vision and quantised checkpoints, and those that must be refused."""

import json
import logging
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from tests.support import local
from tests.support.cluster import environment
from tests.support.models import CHAT_TEMPLATE, load_stock, reference, save_model, save_vision_model
from tests.support.tools import fetched
from tests.support.vision import claim_for, picture, save_seeing_model
from tokenwire.errors import SetupError
from tokenwire_workers.loading.checkpoint import Checkpoint
from tokenwire_workers.loading.metadata import ModelMetadata

PROMPT = list(range(5, 50))
DOWN = "model.layers.1.mlp.down_proj.weight"


def rewrite(folder, change=lambda weights: weights, **config):
    weights, file = folder / "model.safetensors", folder / "config.json"
    save_file(
        change({k: v.clone() for k, v in load_file(weights).items()}), weights, {"format": "pt"}
    )
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


def check_reply(model, stock, prompt=PROMPT, count=8):
    request = {"prompt": prompt, "temperature": 0, "logprobs": True, "max_tokens": count}
    (result,), (ids, logprobs) = local.run(model, request), reference(stock, prompt, count)
    assert (result.ids, result.logprobs) == (ids, pytest.approx(logprobs, abs=1e-3))
    return result


TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}  # fmt: skip
GEMMA_TEXT = {"num_hidden_layers": 2, "sliding_window": 20}


@pytest.mark.parametrize(
    ("kind", "text", "vision", "fields", "backend"),
    [
        ("mistral3", "mistral", TOWER | {"model_type": "pixtral"}, {}, "batched"),
        ("mistral3", "ministral3", TOWER | {"model_type": "pixtral"}, {}, "batched"),
        ("qwen3_vl", "qwen3_vl_text", QWEN_TOWER, {"text_config": {"rope_parameters": MROPE}}, "batched"),
        ("qwen2_5_vl", "qwen2_5_vl_text", QWEN_TOWER, {"text_config": {"rope_parameters": MROPE, "hidden_size": 64}}, "batched"),
        ("gemma3", "gemma3_text", TOWER, {"text_config": GEMMA_TEXT}, "batched"),
        ("gemma4", "gemma4", TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4}, {}, "batched"),
        ("qwen3_5", "qwen3_5", QWEN_TOWER, {}, "batched"),
    ],
)  # fmt: skip
def test_the_text_part_of_a_vision_checkpoint_is_served(tmp_path, kind, text, vision, fields, backend, caplog, monkeypatch):  # fmt: skip
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    folder = save_vision_model(tmp_path, kind, text, vision, **fields)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    model = local.load(folder)
    assert (model.decoder.name, model.metadata.tokenizer.chat_template) == (backend, CHAT_TEMPLATE)
    assert "undefined behavior" not in caplog.text
    check_reply(model, load_stock(folder, AutoModelForImageTextToText))
    kept = [name for name, _ in model.decoder._backend.model.named_modules()]
    assert not [name for name in kept if re.search("vision_tower|visual", name)]


@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolLM2-360M-Instruct"])
def test_real_weights_give_the_greedy_text_of_transformers(name):
    name, loader = fetched(f"HuggingFaceTB/{name}"), [AutoModelForImageTextToText] * ("VLM" in name)
    tokenizer, question = AutoTokenizer.from_pretrained(name), "What is the capital of France?"
    content = [{"type": "text", "text": question}] if loader else question
    turn = [{"role": "user", "content": content}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    ids, _ = reference(load_stock(name, *loader), prompt, 12)
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0}
    (result,) = local.run(local.load(name), request | {"max_tokens": 12})
    assert result.ids == ids
    assert result.text.strip() == tokenizer.decode(ids, skip_special_tokens=True).strip()
    assert "Paris" in result.text


def without(name):
    return lambda weights: {key: value for key, value in weights.items() if key != name}


def old_gptq(weights):
    return {re.sub(r"proj\.weight", "proj.qweight", key): value for key, value in weights.items()}


def adding(*names):
    return lambda weights: weights | {name: torch.ones(1) for name in names}


@pytest.mark.parametrize(
    ("architecture", "change", "config", "message"),
    [
        ("llama", without(DOWN), {}, f"needs: {DOWN}; its files are incomplete"),
        ("llama", without("lm_head.weight"), {}, "needs: lm_head.weight;"),
        ("llama", lambda w: {f"_orig_mod.{k}": v for k, v in w.items()}, {}, r"needs: \S+ and 20 more; .*compiled"),
        ("llama", old_gptq, {}, "down_proj.weight and 13 more; it is quantised"),
        ("llama", adding(f"{DOWN}_scale"), {}, f"{DOWN}_scale; it is quantised"),
        ("llama", adding(f"{DOWN}_scale_inv"), {}, f"{DOWN}_scale_inv; it is quantised"),
        ("llama", adding("base_model.model.x.lora_A.weight"), {}, "lora_A.weight; it holds an adapter"),
        ("llama", adding("model.layers.0.self_attn.q_proj.bias"), {}, "q_proj.bias; its config.json"),
        ("llama", dict, {"num_hidden_layers": 1}, r"lacks: model\.layers\.1\."),
        ("llama", dict, {"intermediate_size": 64}, r"down_proj.weight is \[48, 80\], and LlamaForCausalLM needs \[48, 64\]"),
        ("qwen3_moe", without("model.layers.0.mlp.experts.2.up_proj.weight"), {}, r"experts\.2\.up_proj\.weight"),
        ("qwen3_moe", without("model.layers.0.mlp.experts.3.down_proj.weight"), {}, r"experts\.3\.down_proj\.weight"),
        ("llama", lambda w: {k: v for k, v in w.items() if "layers" in k or "norm" in k}, {"tie_word_embeddings": True}, "needs: model.embed_tokens.weight"),
        ("llama", lambda w: w | {DOWN: w[DOWN].to(torch.int8)}, {}, f"scale others: {DOWN}_scale"),
        ("llama", old_gptq, {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised with gptq, .*--upstream$"),
        ("llama", dict, {"quantization_config": {"quant_method": "exl2"}}, "quantised with exl2, .*--upstream$"),
        ("llama", dict, {"quantization_config": {"bits": 4, "group_size": 64}}, "quantised with a method .*--upstream$"),
    ],
)  # fmt: skip
def test_wrong_weights_are_refused_by_name(tmp_path, architecture, change, config, message):
    folder = save_model(tmp_path, architecture)
    rewrite(tmp_path, change, **config)
    with pytest.raises(SetupError, match=message):
        Checkpoint(ModelMetadata(folder))


def test_an_adapter_is_refused_beside_its_model_or_alone(tmp_path):
    folder = save_model(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(SetupError, match=r"adapter_config\.json.*merge"):
        Checkpoint(ModelMetadata(folder))
    (tmp_path / "config.json").unlink()
    with pytest.raises(SetupError, match="only an adapter; merge"):
        ModelMetadata(folder)


def test_a_file_that_is_cut_short_is_named(tmp_path):
    folder, file = save_model(tmp_path), tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(SetupError, match=r"model\.safetensors is damaged or cut short"):
        Checkpoint(ModelMetadata(folder))


def test_damaged_generation_defaults_are_named(tmp_path):
    folder = save_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 2],}')
    with pytest.raises(SetupError, match=r"generation_config\.json is not valid JSON: .*line 1"):
        ModelMetadata(folder)


def test_weights_that_give_no_finite_logits_are_refused(tmp_path):
    folder = save_model(tmp_path)
    rewrite(tmp_path, lambda weights: weights | {DOWN: weights[DOWN] * torch.nan})
    with pytest.raises(SetupError, match="logits are not finite"):
        local.load(folder)


def test_gguf_is_sent_upstream(tmp_path):
    (file := tmp_path / "model.gguf").write_bytes(b"GGUF\x03\xff")
    for source in (file, tmp_path):
        with pytest.raises(SetupError, match=r"it is GGUF; .*--upstream"):
            ModelMetadata(str(source))


def test_weights_that_change_nothing_are_let_through(tmp_path):
    folder = save_model(tmp_path)
    before = Checkpoint(ModelMetadata(folder)).fingerprint
    spare = ["v_head.weight", "model.layers.0.self_attn.k_scale", "model.layers.2.eh_proj.weight"]
    rewrite(tmp_path, adding(*spare, "model.visual.proj.weight"), num_nextn_predict_layers=1)
    assert Checkpoint(ModelMetadata(folder)).fingerprint == before


def test_a_worker_that_lacks_a_weight_exits_with_its_name(tmp_path, cluster):
    folder = save_model(tmp_path)
    rewrite(tmp_path, without(DOWN))
    env = environment() | {"TOKENWIRE_MODEL": folder, "TOKENWIRE_REDIS_URL": cluster.redis.url}
    command = [sys.executable, "-m", "tokenwire_workers"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2
    assert DOWN in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("block", [8, None])  # as Qwen's are, and as Ministral 3 is
def test_fp8_weights_are_scaled(tmp_path, block):
    exact, folder = tmp_path / "exact", tmp_path / "fp8"
    for each in (exact, folder):
        save_model(each)
    scale, weights, scales = 2.0**-9, load_file(exact / "model.safetensors"), {}
    small = {k: (v / scale).to(torch.float8_e4m3fn) for k, v in weights.items() if "proj" in k}
    for key, value in small.items():
        shape = [size // block for size in value.shape] if block else []
        scales[f"{key}_scale_inv"] = torch.full(shape, scale)
        if not block:
            scales[key.replace("weight", "activation_scale")] = torch.tensor(0.5)
    rewrite(exact, lambda w: w | {key: value.float() * scale for key, value in small.items()})
    stated = {"quant_method": "fp8", "weight_block_size": block and [block, block]}
    stated["activation_scheme"] = "dynamic" if block else "static"
    rewrite(folder, lambda w: w | small | scales, quantization_config=stated)
    check_reply(local.load(str(folder)), str(exact))
    rewrite(folder, without(f"{DOWN}_scale_inv"))
    with pytest.raises(SetupError, match=f"{DOWN}_scale_inv; its files are incomplete$"):
        Checkpoint(ModelMetadata(str(folder)))


def test_mxfp4_gpt_oss_is_batched(tmp_path):
    exact, folder = tmp_path / "exact", tmp_path / "mxfp4"
    for each in (exact, folder):
        save_model(each, "gpt_oss", dtype=torch.bfloat16, hidden_size=64, intermediate_size=32)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    plain, packed = load_file(exact / "model.safetensors"), {}
    for key in [key for key in plain if key.endswith("_proj")]:
        experts, inputs, outputs = plain[key].shape
        codes = torch.randint(16, (experts, outputs, inputs))
        plain[key] = (torch.cat((values, -values))[codes] / 16).mT.bfloat16().contiguous()
        pairs = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        packed[f"{key}_blocks"] = pairs.view(experts, outputs, -1, 16)
        packed[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 4).byte()
    rewrite(exact, lambda _: {key: value.clone() for key, value in plain.items()})
    rest = {key: value for key, value in plain.items() if not key.endswith("_proj")}
    rewrite(folder, lambda _: rest | packed, quantization_config={"quant_method": "mxfp4"})
    model = local.load(str(folder))
    assert model.decoder.name == "batched"
    check_reply(model, str(exact))
    rewrite(folder, without(lost := "model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(SetupError, match=f"{lost}; its files are incomplete$"):
        Checkpoint(ModelMetadata(str(folder)))


class HalvedConfig(QuantizationConfigMixin):
    def __init__(self, quant_method):
        self.quant_method = quant_method


class HalvedLinear(torch.nn.Linear):
    """Like a real quantiser's layer, it works only with its weight in the stored type."""

    def forward(self, x):
        assert self.weight.dtype == torch.float16
        return (2 * x.float() @ self.weight.float().T).to(x.dtype)


class HalvedQuantiser(HfQuantizer):
    is_trainable = False

    def is_serializable(self):
        return False

    def _process_model_after_weight_loading(self, model, **_):
        for block in model.get_decoder().layers[1:2]:
            layer = block.mlp.down_proj
            layer.__class__, layer.weight.data = HalvedLinear, layer.weight.half()


@pytest.mark.parametrize(("backend", "chosen"), [("auto", "batched"), ("plain", "plain")])
def test_a_model_that_stays_quantised_is_not_cast(tmp_path, monkeypatch, backend, chosen):
    monkeypatch.setitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "halved", HalvedConfig)
    monkeypatch.setitem(AUTO_QUANTIZER_MAPPING, "halved", HalvedQuantiser)
    folder = save_model(tmp_path)
    stock = load_stock(folder)
    weight = stock.get_parameter(DOWN)
    weight.data = 2 * weight.half().float()
    rewrite(tmp_path, quantization_config={"quant_method": "halved"})
    model = local.load(folder, backend=backend)
    assert model.decoder.name == chosen
    check_reply(model, stock)


@pytest.mark.parametrize("method", ["halved", "fp8"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_quantised_model_reads_images(tmp_path, monkeypatch, family, method):
    def logprobs():
        model = local.load(folder, threads=1)
        return local.finish(model, model.prepare(claim_for([("user", picture(0))])))[0].logprobs

    monkeypatch.setitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "halved", HalvedConfig)
    monkeypatch.setitem(AUTO_QUANTIZER_MAPPING, "halved", HalvedQuantiser)
    folder, weights = save_seeing_model(tmp_path, family), load_file(tmp_path / "model.safetensors")
    (down,) = (key for key in weights if key.endswith(DOWN.removeprefix("model")))
    small = weights[down].to(torch.float8_e4m3fn)
    rewrite(tmp_path, lambda w: w | {down: 2 * small.float()})
    expected = logprobs()
    stored, stated = {down: small.float()}, {"quant_method": method}
    if method == "fp8":
        stored = {down: small, f"{down}_scale_inv": torch.tensor(2.0)}
        stated["weight_block_size"] = None
    rewrite(tmp_path, lambda w: w | stored, quantization_config=stated)
    assert logprobs() == pytest.approx(expected, abs=1e-3)
