"""What follows from a model's config: its lengths, and a digest of how it computes."""

import hashlib
import json
import re
from collections.abc import Collection
from typing import Any

_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Any field not named here is taken to change the logits.
_NO_EFFECT_ON_LOGITS = re.compile(
    r"_.*|.*dropout.*|.*_pdrop|(bos|eos|pad)_token_id|transformers.*|architectures|auto_map"
    r"|(torch_)?dtype|use_cache|initializer_range|(vision|audio)_config|task_specific_params"
    r"|do_sample|temperature|top_[kp]|min_p|repetition_penalty|max_length"
)
# These kinds of rotary scaling read `max_position_embeddings`. For others it is only a limit.
_SCALED_BY_CONTEXT = re.compile(r'"(dynamic|longrope|su|yarn)"')


def stated_context(config: Any) -> int | None:
    """The most tokens that a text config allows, if it says."""
    stated = [getattr(config, field, None) for field in _CONTEXT_FIELDS]
    context = min((int(limit) for limit in stated if limit and limit > 0), default=None)
    rope = getattr(config, "rope_parameters", None) or {}
    if context and rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Model cards say to add YaRN to the config, and leave its old limit standing.
        return max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return context


def rope_switch(config: Any) -> int | None:
    """With LongRoPE, the length beyond which every position of a sequence is rotated otherwise."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def config_digest(config_file: dict[str, Any], eos_ids: Collection[int]) -> str:
    """Equal for two copies of the same weights only if one can go on with the other's reply.

    It is taken of the file, since the defaults that transformers adds vary with its version.
    """
    limits = () if _SCALED_BY_CONTEXT.search(json.dumps(config_file)) else _CONTEXT_FIELDS

    def relevant(fields: dict[str, Any]) -> dict[str, Any]:
        return {
            name: relevant(value) if name == "text_config" else value
            for name, value in fields.items()
            if value is not None and name not in limits and not _NO_EFFECT_ON_LOGITS.fullmatch(name)
        }

    described = json.dumps([relevant(config_file), sorted(eos_ids)], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:16]
