"""The fields of vLLM, llama-server and OpenAI that Tokenwire spells otherwise, or lacks.

Those that have no effect need no code. docs/openai.md lists them all.
"""

from collections.abc import Mapping
from typing import Any

from tokenwire.errors import invalid

NO_LIMIT = -1  # as `n_predict`, or as a budget
_BUDGETS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
_SPELLINGS = {"repeat_penalty": "repetition_penalty", "n_predict": "max_tokens", "n_cmpl": "n"}
_SPELLINGS |= dict.fromkeys(_BUDGETS, "thinking_budget")

# Each would change the answer. Clients send their defaults along, so those values pass.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "context_management": (),
    "moderation": (),
    "personality": (),
    # vLLM
    "allowed_token_ids": (),
    "bad_words": (),
    "cache_salt": (),
    "chat_template": (),
    "documents": (),
    "ec_transfer_params": (),
    "enable_response_messages": (False,),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "logits_processors": (),
    "logprob_token_ids": (),
    "min_tokens": (0,),
    "previous_input_messages": (),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "stop_token_ids": (),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": (),
    "watermarking": (False,),
    # llama-server
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "generation_prompt": (),
    "grammar_lazy": (False,),
    "grammar_triggers": (),
    "lora": (),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "parse_tool_calls": (True,),
    "post_sampling_probs": (False,),
    "preserved_tokens": (),
    "reasoning_control": (False,),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": (),
    "return_tokens": (False,),
    "samplers": (),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "top_n_sigma": (0, -1),
    "typical_p": (1,),
    "xtc_probability": (0,),
}


def translated(fields: dict[str, Any], unsupported: Mapping[str, tuple[Any, ...]]) -> Any:
    """A body in Tokenwire's spelling. Refuses what it asks for and can't have."""
    for name, harmless in unsupported.items():
        if fields.get(name) not in (None, "", [], {}, *harmless):
            raise invalid(f"{name}: not supported", name)
    fields = {name: value for name, value in fields.items() if value is not None}
    for theirs, ours in _SPELLINGS.items():
        value = fields.get(theirs)
        is_unlimited = value == NO_LIMIT and ours in ("max_tokens", "thinking_budget")
        if value is not None and not is_unlimited and fields.setdefault(ours, value) != value:
            raise invalid(f"{theirs}: differs from {ours}, which means the same", theirs)
    if fields.get("repetition_penalty", 1) != 1 and fields.get("repeat_last_n", -1) != -1:
        raise invalid("repeat_last_n: not supported; the penalty counts all", "repeat_last_n")
    if fields.get("seed") == -1:  # llama-server's clients send this for a random one
        del fields["seed"]
    if type(rank := fields.get("priority")) is int:  # in vLLM, lower is sooner
        fields["priority"] = "high" if rank < 0 else "low" if rank > 0 else "normal"
    return fields
