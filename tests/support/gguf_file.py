"""Writes a Llama checkpoint with a byte-level tokenizer as a GGUF file for llama-server."""

import json

import gguf
from transformers import AutoModelForCausalLM, AutoTokenizer


def save_gguf(checkpoint, path, pre_tokenizer="smollm"):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, AutoTokenizer.from_pretrained(checkpoint), pre_tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head, llama.cpp its neighbouring pairs.
            halves = weights.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weights = halves.transpose(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def _add_tokenizer(writer, tokenizer, pre_tokenizer):
    ids = range(len(tokenizer))
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    kinds = [gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in ids]
    writer.add_token_types(kinds)
    # llama.cpp wants at least one merge. No text has these two characters in this spelling.
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["⁀ ⁀"])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
