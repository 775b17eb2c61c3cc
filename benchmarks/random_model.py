"""Saves random weights in the shape of a real model, for a machine that can't download one.

python -m benchmarks.random_model llama-8b FOLDER [TOKENIZER]

llama.cpp's converter needs a real tokenizer, named as a model with the shape's vocabulary size.
"""

import sys
from itertools import islice, product
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tokenwire.cli.workload import WORDS

_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_FIELDS += ("num_attention_heads", "num_key_value_heads", "tie_word_embeddings")
SHAPES = {
    "tiny": (1000, 64, 128, 2, 4, 2, True),
    "smollm2-135m": (49152, 576, 1536, 30, 9, 3, True),
    "llama-1b": (49152, 2048, 8192, 16, 32, 8, True),
    "llama-8b": (128256, 4096, 14336, 32, 32, 8, False),
    "qwen3.5-110m": (49152, 640, 1792, 16, 4, 2, True),
}
_HYBRID = {"head_dim": 128, "linear_num_key_heads": 4, "linear_num_value_heads": 4}


def save(shape: str, folder: str, tokenizer: str | None = None) -> None:
    sizes: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    kind, more = ("qwen3_5_text", _HYBRID) if shape.startswith("qwen3.5") else ("llama", {})
    sizes |= more | {"max_position_embeddings": 32768, "eos_token_id": 0, "bos_token_id": None}
    config = AutoConfig.for_model(kind, **sizes)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if tokenizer:
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        return
    fillers = ("_" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    words = ["</s>", *WORDS, *islice(fillers, config.vocab_size - len(WORDS) - 1)]
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "</s>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)


if __name__ == "__main__":
    save(*sys.argv[1:])
