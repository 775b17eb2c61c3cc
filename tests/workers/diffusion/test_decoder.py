import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support import local
from tests.support.diffusion import MASK, VOCABULARY, edit_config, rest_of_alphabet, save_random
from tests.support.models import EOS
from tokenwire.errors import SetupError, TokenwireError
from tokenwire.protocol import Frame
from tokenwire.settings import WorkerSettings
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.diffusion.block import Block
from tokenwire_workers.diffusion.decoder import show_draft
from tokenwire_workers.diffusion.families import recognise

PROMPTS = [[0, 70], [0, 40, 41, 42], list(range(50, 91))]
LLADA_NAMES = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "lm_head": "model.transformer.ff_out",
    "model.layers": "model.transformer.blocks",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "mlp.gate_proj": "ff_proj",
    "mlp.down_proj": "ff_out",
    "mlp.": "",
}


def load(folder, **settings):
    return local.load(folder, threads=1, **settings)


def reference(model, prompt, count, size, block_causal, shift):
    """One token per pass by the stock model, with a dense mask and no cache or batch."""
    total = len(prompt) + count
    tokens, logprobs = prompt + [MASK] * (count + size), {}
    origin = 0 if block_causal else len(prompt)
    for _ in range(count):
        end = tokens.index(MASK) - (tokens.index(MASK) - origin) % size + size
        length = end if block_causal else total
        blocks = torch.arange(length) // (size if block_causal else length)
        mask = torch.zeros(length, length).masked_fill(blocks[:, None] < blocks, -torch.inf)
        logits = model(torch.tensor([tokens[:length]]), attention_mask=mask[None, None]).logits[0]
        logits[:, MASK] = -torch.inf
        best = logits.log_softmax(-1).max(-1)
        holes = [at for at in range(min(end, total)) if tokens[at] == MASK]
        at = max(holes, key=lambda at: best.values[at - shift])
        tokens[at], logprobs[at] = best.indices[at - shift].item(), best.values[at - shift].item()
    return tokens[len(prompt) : total], [logprobs[at] for at in sorted(logprobs)]


def assert_as_stock(stock, model, *family):
    options = {"max_tokens": 10, "ignore_eos": True, "logprobs": True}
    results = local.run(model, *({"prompt": prompt} | options for prompt in PROMPTS))
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids, logprobs = reference(stock, prompt, 10, *family)
        assert result.ids == ids
        assert result.logprobs == pytest.approx(logprobs, abs=1e-3)
    assert model.decoder.page_use[0] == 0


@pytest.mark.parametrize(
    ("name", "architecture", "config", "settings", "family"),
    [
        ("dream", "qwen2", {"model_type": "Dream"}, {"block_size": 4}, (4, False, 1)),
        ("mdlm", "qwen3", {"model_type": "a2d-qwen3"}, {}, (32, False, 0)),
        ("bd3lm", "qwen3", {"model_type": "a2d-qwen3"}, {}, (32, True, 0)),
        ("sdar", "qwen3", {"model_type": "sdar"}, {}, (4, True, 0)),
        ("sdar", "qwen3", {"model_type": "sdar"}, {"block_cache": False}, (4, True, 0)),
        ("sdar", "qwen3", {"model_type": "sdar"}, {"cache_mb": 0.05, "pass_tokens": 8}, (4, True, 0)),
        ("fast", "qwen2", {"model_type": "Fast_dLLM_Qwen", "bd_size": 4}, {}, (4, True, 1)),
        ("other", "llama", {}, {"diffusion": "full"}, (32, False, 0)),
        ("other", "qwen3", {"model_type": "new"}, {"diffusion": "block-causal", "stock_model": "qwen3", "shift_logits": True, "block_size": 3}, (3, True, 1)),
    ],
)  # fmt: skip
def test_a_family_decodes_as_its_stock_class(
    tmp_path_factory, name, architecture, config, settings, family
):
    remote = {"auto_map": {"AutoConfig": "absent.Config"}, "mask_token_id": MASK}
    stock, folder = save_random(tmp_path_factory.mktemp(name), architecture, **config | remote)
    assert_as_stock(stock, load(folder, threshold=2, **settings), *family)


def test_llada_is_llama_under_other_names(tmp_path):
    stock, folder = save_random(tmp_path, "llama")
    weights = {}
    for name, weight in stock.state_dict().items():
        for ours, theirs in LLADA_NAMES.items():
            name = name.replace(ours, theirs)
        weights[name] = weight
    save_file(weights, tmp_path / "model.safetensors")
    sizes = {"d_model": 48, "mlp_hidden_size": 80, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
    config = {"model_type": "llada", "embedding_size": VOCABULARY, "max_sequence_length": 99}
    config |= {"block_type": "llama", "rope": True, "alibi": False, "multi_query_attention": None}
    config |= {"weight_tying": False, "rope_theta": 500.0, "mask_token_id": MASK}
    Path(folder, "config.json").write_text(json.dumps(config | sizes))
    stock.config.rope_parameters["rope_theta"] = 500.0
    stock.model.rotary_emb = type(stock.model.rotary_emb)(stock.config)
    model = load(folder, threshold=2)
    assert model.context == 99
    assert_as_stock(stock, model, 32, False, 0)


@pytest.mark.parametrize(
    ("kind", "mask_id"),
    [("llada", 126336), ("Dream", 151666), ("sdar", 151669), ("Fast_dLLM_Qwen", 151665), ("qwen3", None)],
)  # fmt: skip
def test_families_are_recognised_by_their_config(tmp_path, kind, mask_id):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    family = recognise(WorkerSettings(_env_file=None, model=[str(tmp_path)]))
    assert (family and family.mask_id) == mask_id


def test_a_model_that_does_not_fit_is_explained(tmp_path):
    _, folder = save_random(tmp_path, "llama", model_type="new")
    with pytest.raises(SetupError, match="no model type 'new'; see --stock-model"):
        load(folder, diffusion="full")
    with pytest.raises(SetupError, match="lacks weights that Qwen3ForCausalLM needs"):
        load(folder, diffusion="full", stock_model="qwen3")
    edit_config(folder, model_type="llama")
    with pytest.raises(SetupError, match=f"--mask-id: .* {VOCABULARY - 1}, got 999"):
        load(folder, diffusion="full", mask_id=999)
    _, folder = save_random(tmp_path / "biased", "qwen2")
    with pytest.raises(SetupError, match="has weights that LlamaForCausalLM lacks"):
        load(folder, diffusion="full", stock_model="llama")


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("babbler")
    return load(save_random(folder, "qwen3", model_type="sdar", mask_token_id=MASK)[1])


def test_a_seed_gives_one_reply_in_any_batch_and_after_a_move(babbler):
    options = {"prompt": "hello", "max_tokens": 14, "temperature": 1, "ignore_eos": True}
    options |= {"frequency_penalty": 0.5, "top_p": 0.9}
    (alone,) = local.run(babbler, options | {"seed": 1})
    other, batched = local.run(babbler, options | {"seed": 2}, options | {"seed": 1})
    assert alone.ids == batched.ids != other.ids

    claim = local.prepare(babbler, **options, seed=1).claim
    logged = [
        Frame.of(event["type"], json.dumps(event)) for event in alone.events[:7]
    ]  # `started` and two blocks
    moved = babbler.prepare(replace(claim, seq=7, events=logged))
    assert (
        json.loads("{" + moved.take_update()["record"][-1] + "}")["nfe"] == alone.tokens[5]["nfe"]
    )
    (result,) = local.finish(babbler, moved)
    assert [t | {"id": ""} for t in result.tokens] == [t | {"id": ""} for t in alone.tokens[6:]]


def test_a_stop_string_does_not_wait_for_the_rest_of_its_block(tmp_path):
    _, folder = save_random(tmp_path, "qwen3", model_type="a2d-qwen3", mask_token_id=MASK)
    model, passes = load(folder, threshold=2), []
    for seed in range(6):
        options = {"prompt": "hello", "max_tokens": 16, "temperature": 1, "ignore_eos": True}
        (whole,) = local.run(model, options | {"seed": seed})
        stop = next(character for character in whole.text if character.isascii())
        (cut,) = local.run(model, options | {"seed": seed, "stop": stop})
        assert (cut.text, cut.finish) == (whole.text.partition(stop)[0], "stop_sequence")
        assert whole.tokens[-1]["nfe"] == 16
        passes.append(cut.tokens[-1]["nfe"])
    assert min(passes) < 16


def test_a_budget_ends_a_thought_inside_a_block(babbler):
    (letter,) = babbler.metadata.tokenizer.encode("a", add_special_tokens=False)
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>"}]
    options = {"messages": messages, "continue_final_message": True, "max_tokens": 20}
    for budget in range(5):
        asked = {"thinking_budget": budget, "logit_bias": {str(letter): 100}}
        (result,) = local.run(babbler, options | asked)
        assert "".join(token.get("reasoning", "") for token in result.tokens) == "a" * budget
        assert result.text == "a" * (20 - budget - len("</think>"))


def test_the_cache_spares_finished_blocks(babbler):
    generation, widths = local.prepare(babbler, prompt="x" * 39, ignore_eos=True), []
    hook = babbler.decoder._network._model.register_forward_pre_hook(
        lambda _, args, kwargs: widths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    for _ in range(6):
        babbler.decoder.step([generation])
    hook.remove()
    assert widths == [44, 4, 4, 4, 8, 4]
    assert babbler.decoder.page_use[0] == 2
    babbler.decoder.forget(generation)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"json_schema": {}}, "json_schema"),
        ({"regex": "a"}, "regex"),
        ({"grammar": 'start: "a"'}, "grammar"),
        ({"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}, "tool_choice"),
        ({"echo": True, "logprobs": True}, "echo"),
        ({"continue_from": {"id": "a1"}}, "continue_from"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(babbler, options, name):
    with pytest.raises(TokenwireError, match=f"invalid_request: {name}: "):
        local.prepare(babbler, messages=[{"role": "user", "content": "a"}], **options)


@pytest.mark.parametrize("block_cache", [True, False])
def test_the_counter_counts_from_every_alignment(counter, block_cache):
    prompts = ["ab", "cde", "fghi", "jklmn", "uvwx"]
    results = local.run(load(counter, block_cache=block_cache), *({"prompt": p} for p in prompts))
    assert [result.text for result in results] == list(map(rest_of_alphabet, prompts))


def test_padding_changes_nothing_for_a_masked_lm(copier):
    model = load(copier, threshold=2)
    requests = [{"prompt": "abc" * n, "max_tokens": 4, "logprobs": True} for n in (1, 8, 3, 7)]
    for request, batched in zip(requests, local.run(model, *requests), strict=True):
        (alone,) = local.run(model, request)
        assert batched.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


@pytest.mark.gpu
def test_known_answers_on_a_gpu(copier, counter):
    for folder, prompt, answer in [(copier, "hagbeddcfa", "hagbeddcfa"), (counter, "uvwx", "yz")]:
        results = local.run(load(folder, device="cuda"), {"prompt": prompt}, {"prompt": prompt})
        assert [result.text for result in results] == [answer] * 2


def test_a_masked_lm_ends_when_its_context_is_full(copier):
    model = load(copier)
    (result,) = local.run(model, {"prompt": "abcdefghab", "max_tokens": 512, "ignore_eos": True})
    assert (result.finish, len(result.ids)) == ("max_length", 48 - 11 - 1)  # one is the separator


def test_a_masked_lms_generation_config_may_be_absent_but_not_damaged(copier, tmp_path):
    config = shutil.copytree(copier, tmp_path / "model") / "generation_config.json"
    config.write_text("{")
    with pytest.raises(SetupError, match=r"generation_config\.json is not valid JSON"):
        load(str(config.parent))
    config.unlink()
    assert load(str(config.parent)).metadata.sampling_defaults["repetition_penalty"] == 1.3


def test_drafts_keep_masks_whole_and_hide_stop_strings(babbler):
    def draft(tokens, **options):
        generation = local.prepare(babbler, prompt="a", **options)
        encode = babbler.metadata.tokenizer.encode
        ids = [id for t in tokens for id in (encode(t, add_special_tokens=False) if t else [None])]
        show_draft(generation, ids, MASK)
        return json.loads(generation.take_update()["draft"])["text"]

    assert draft(["a", None, "日"], stop=["MASK", "|"]) == "a<|MASK|>日"
    assert draft([None, "b.c"], stop=["."]) == "<|MASK|>b"


def test_a_block_commits_what_is_sure_and_at_least_the_best():
    block = Block(5, {EOS})
    block.commit(
        [
            SampledToken(7, -3),
            SampledToken(8, -1),
            SampledToken(9, -2),
            SampledToken(EOS, -4),
            SampledToken(9, -4),
        ],
        0.9,
    )
    assert (block.tokens, block.prefix) == ([None, 8, None, None, None], [])
    block.commit(
        [
            SampledToken(7, -0.01),
            SampledToken(9, -2),
            SampledToken(EOS, -0.02),
            SampledToken(9, -4),
        ],
        0.9,
    )
    assert (block.tokens, block.holes) == ([7, 8, None, EOS], [2])
    assert [sampled.token_id for sampled in block.prefix] == [7, 8]


def test_a_run_crosses_blocks_but_not_holes():
    block = Block(6, ())
    block.cells[0] = block.cells[4] = block.cells[5] = SampledToken(7)
    assert block.has_run(3, [7, 7])
    assert not block.has_run(3, [7, 8])
