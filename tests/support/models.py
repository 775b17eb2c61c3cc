"""Tiny tokenizers and random models, saved as the folders that a user would point a worker at."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
WORDS = ["red", " EN", "ING", " blue", " the", "Hello", " world", "é", "日本", "\n\n"]
BOS, EOS, END = 0, 1, 2
CONTEXT = 2048

_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_WINDOWED = {"sliding_window": 20, "head_dim": 16}
_EXPERTS = {"num_experts_per_tok": 2}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 512,
}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "moe_intermediate_size": 32, "head_dim": 12}
_SHARED_EXPERT = _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}
_SHARED_EXPERT |= {"shared_expert_intermediate_size": 32}
_GRANITE = _EXPERTS | {"num_local_experts": 4, "shared_intermediate_size": 32}
_GRANITE |= {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
_GRANITE |= {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
_NEMOTRON = {name: size for name, size in _SIZES.items() if name != "num_hidden_layers"} | _ROUTED
_NEMOTRON |= {"layers_block_type": ["mamba", "moe", "attention"], "n_groups": 1, "chunk_size": 16}
_NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 12, "ssm_state_size": 8}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 32}
ARCHITECTURES = {
    "llama": ("llama", _SIZES),
    "gpt2": ("gpt2", {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}),
    "qwen2": ("qwen2", _SIZES),
    "qwen3": ("qwen3", _SIZES | {"head_dim": 20}),
    "mistral": ("mistral", _SIZES | {"sliding_window": 20}),
    "gemma2": (
        "gemma2",
        _SIZES | {"sliding_window": 20, "head_dim": 16, "attn_logit_softcapping": 2.0},
    ),
    "phi3": ("phi3", _SIZES),
    "mpt": ("mpt", {"d_model": 48, "n_heads": 4, "n_layers": 2, "max_seq_len": 64}),
    "mamba": ("mamba", {"hidden_size": 48, "num_hidden_layers": 2, "state_size": 8}),
    "lfm2": ("lfm2", _SIZES | {"layer_types": ["conv", "full_attention"]}),
    "gpt_oss": ("gpt_oss", _SIZES | _WINDOWED | _EXPERTS | {"num_local_experts": 4}),
    "gemma4": ("gemma4_text", _SIZES | _WINDOWED | _GEMMA4),
    "qwen3_moe": ("qwen3_moe", _SIZES | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}),
    "qwen3_5": ("qwen3_5_text", _SIZES | _LINEAR),
    "smollm3": ("smollm3", _SIZES),
    "glm4_moe": ("glm4_moe", _SIZES | _ROUTED),
    "granite4": ("granitemoehybrid", _SIZES | _GRANITE),
    "nemotron3": ("nemotron_h", _NEMOTRON),
    "qwen3_5_moe": ("qwen3_5_moe_text", _SIZES | _LINEAR | _SHARED_EXPERT),
}
_MAMBA_FIRST = {"layer_types": ["mamba", "attention"]}
HYBRIDS = [
    ("qwen3_5", {"linear_num_value_heads": 4, "linear_value_head_dim": 40}),
    ("qwen3_5_moe", {}),
    ("nemotron3", {"n_groups": 2}),
    ("nemotron3", {"layers_block_type": ["mamba", "mlp", "attention", "mamba"]}),
    ("granite4", _MAMBA_FIRST),
    ("granite4", _MAMBA_FIRST | {"num_local_experts": 0, "position_embedding_type": "nope"}),
    ("lfm2", {}),
]


def spell(text):
    """A byte-level vocabulary's name for a text."""
    return "".join(bytes_to_unicode()[byte] for byte in text.encode())


def byte_tokenizer(template=CHAT_TEMPLATE):
    """Encodes a byte at a time and adds a BOS. Its WORDS come from the model only."""
    names = ["<s>", "</s>", "<|end|>", *bytes_to_unicode().values(), *map(spell, WORDS)]
    core = Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    core.add_special_tokens(["<s>", "</s>", "<|end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def sentencepiece_tokenizer():
    """Decodes as Llama 2's does: a mark for spaces, and a token for each byte to fall back on."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["▁", "a", "▁a", "▁Good", "▁morning", "▁all", "ing", "▁▁", "é", "."]
    vocabulary = {name: id for id, name in enumerate(names)}
    core = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True, ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def random_model(architecture, vocab_size, seed=0, **overrides):
    """Weights large enough that every token of the context sways the reply."""
    kind, sizes = ARCHITECTURES[architecture]
    special = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    options = sizes | special | {"tie_word_embeddings": False, "vocab_size": vocab_size}
    config = transformers.AutoConfig.for_model(kind, **options | overrides)
    torch.manual_seed(seed)
    return _enlarge_weights(AutoModelForCausalLM.from_config(config))


def _enlarge_weights(model):
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
        elif "norm" in name or "bias" in name:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
        elif "sinks" in name:
            parameter.normal_(2, 1)
        elif "A_log" in name:  # or a recurrent state would be forgotten within a token
            parameter.uniform_(-5, 0)
    return model


def save_model(folder, architecture="llama", seed=0, tokenizer=None, dtype=None, **overrides):
    tokenizer = tokenizer or byte_tokenizer()
    model = random_model(architecture, len(tokenizer), seed, **overrides)
    model.generation_config.eos_token_id = [EOS, END]
    model.to(dtype or torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_vision_model(folder, kind, text, vision, **fields):
    """A checkpoint with a vision tower. `text` is an architecture, or the fields of its config."""
    tokenizer = byte_tokenizer()
    text_kind, sizes = ARCHITECTURES.get(text, (text, _SIZES | {"head_dim": 16}))
    special = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    text_config = sizes | special | {"model_type": text_kind, "vocab_size": len(tokenizer)}
    text_config |= fields.pop("text_config", {})
    config = transformers.AutoConfig.for_model(
        kind, text_config=text_config, vision_config=vision, **fields
    )
    torch.manual_seed(0)
    _enlarge_weights(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def reference(folder_or_model, prompt_ids, count):
    """Greedy ids and their logprobs from transformers' own `generate`, in float32."""
    model = folder_or_model
    if isinstance(model, str):
        model = load_stock(model)
    ids = torch.tensor([prompt_ids])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, len(prompt_ids) :].tolist()
    steps = zip(output.logits, tokens, strict=True)
    return tokens, [logits[0].log_softmax(-1)[token].item() for logits, token in steps]


def load_stock(name, loader=AutoModelForCausalLM):
    # Eager, since the default attention drops a soft cap without a word.
    return loader.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    ).requires_grad_(False)
