"""Recognises a diffusion model by its config, and says how it is to be run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tokenwire.settings import WorkerSettings
from tokenwire_workers.loading.metadata import source_of


@dataclass(frozen=True)
class Family:
    """How a kind of diffusion model is loaded and decoded."""

    name: str
    stock_model: str | None = None  # the transformers model type that has the same layers
    mask_id: int | None = None  # None: the tokenizer's
    shift_logits: bool = False  # a position's logits are about the token after it
    block_causal: bool = False
    block_size: int = 32
    look_ahead: int = 224  # masks after the block, for a model with full attention
    masked_lm: bool = False


LLADA = Family("LLaDA", "llama", 126336)
DREAM = Family("Dream", "qwen2", 151666, shift_logits=True)
_DLLM = Family("dllm", "qwen3")
_BERT = Family("BERT", block_size=4, look_ahead=8, masked_lm=True)
_BY_MODEL_TYPE = {
    "llada": LLADA,
    "dream": DREAM,
    "a2d-qwen3": _DLLM,
    "sdar": Family("SDAR", "qwen3", 151669, block_causal=True, block_size=4),
    "fast_dllm_qwen": Family("Fast-dLLM v2", "qwen2", 151665, shift_logits=True, block_causal=True),
}


def recognise(settings: WorkerSettings) -> Family | None:
    """None for a left-to-right model. A setting wins over the config, and that over the table."""
    name = settings.model[0]
    config = _read_config(name)
    family = _BY_MODEL_TYPE.get(str(config.get("model_type")).lower())
    if any(str(each).endswith("ForMaskedLM") for each in config.get("architectures") or ()):
        family = family or _BERT
    if family is _DLLM:  # its two kinds have the same config
        family = replace(family, block_causal="bd3lm" in Path(name).name.lower())
    if family is None and settings.diffusion == "auto":
        return None
    stated = {"mask_id": config.get("mask_token_id"), "block_size": config.get("bd_size")}
    given = settings.model_dump(
        include={"stock_model", "mask_id", "shift_logits", "block_size", "look_ahead"}
    )
    if settings.diffusion != "auto":
        given["block_causal"] = settings.diffusion == "block-causal"
    changes = {key: value for key, value in (*stated.items(), *given.items()) if value is not None}
    return replace(family or Family("described"), **changes)


def _read_config(name: str) -> dict[str, Any]:
    try:
        return PreTrainedConfig.get_config_dict(source_of(name))[0]
    except Exception:  # loading the checkpoint meets the same error, and explains it
        return {}
