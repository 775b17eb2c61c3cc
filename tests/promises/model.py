"""The model that wrote the stored replies. Changing it would orphan every release's data.

A reply is continued only by weights with the same fingerprint, so these must have the same bits
on any processor: they are hashed integers over a power of two.
"""

import hashlib

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]"


def save_stable_model(folder):
    names = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=_TEMPLATE
    )
    config = LlamaConfig(
        vocab_size=len(names),
        hidden_size=48,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=0,
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        noise = bytearray(hashlib.shake_128(name.encode()).digest(parameter.numel()))
        weights = torch.frombuffer(noise, dtype=torch.int8).view_as(parameter) / 256
        parameter.copy_(weights if parameter.ndim > 1 else 1 + weights / 4)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
