"""Refuses weights that don't match their model, which transformers would run all the same."""

import re
from collections.abc import Collection, Iterable
from itertools import product
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.utils.hub import cached_file

_CAUSES = {
    r"(^|\.)_orig_mod\.": "it was saved from a compiled model, so take `_orig_mod.` off its names",
    r"^module\.": "it was saved from a parallel wrapper, so take `module.` off its names",
    r"lora_|\.base_layer\.": "it holds an adapter, so merge that with PEFT's merge_and_unload()",
    r"qweight|qzeros|g_idx|scale(s|_inv)?$|weight_packed|_blocks$|absmax|\.SCB$": (
        "it is quantised, and its config.json has no quantization_config that fits; use a copy "
        "that is unquantised or was saved by transformers, or --upstream"
    ),
}
# Masks that old checkpoints stored, and scales for activations, which are not quantised here.
_HARMLESS = re.compile(
    r"((attn|attention)\.bias|masked_bias|causal_mask|inv_freq|\.(k|v|input|activation)_scale)$"
)
_FILES = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin")
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)(\..*)")
_MXFP4_PART = re.compile(r"(.*_proj)_(blocks|scales)")
_SCALED_TYPES = {"F8_E4M3", "F8_E5M2", "I8"}


class WrongWeights(ValueError):
    """The fault is in the checkpoint's files, and not in the library that reads them."""


def weight_files(source: str) -> list[Path]:
    """Those of a folder, or those that have been downloaded from the hub."""
    folder = Path(cached_file(source, "config.json") or source).parent
    return next(filter(None, (sorted(folder.glob(each)) for each in _FILES)), [])


def refuse_adapter(source: str) -> None:
    try:
        found = cached_file(source, "adapter_config.json")
    except OSError:
        return
    if found:
        raise ValueError(
            "it has an adapter (adapter_config.json), which would not be applied; merge it with "
            "PEFT's merge_and_unload(), and save the result in a folder of its own"
        )


def check_report(model: Any, report: dict[str, Any]) -> None:
    """`report` is what `from_pretrained` says of the weights that it could not place."""
    name, unused = type(model).__name__, sorted(report["unexpected_keys"])
    # A head that is tied to the embedding goes missing with it, so it is named last.
    missing = sorted(report["missing_keys"], key=lambda key: ("lm_head" in key, key))
    if missing:  # they would be left random
        cause = _cause(unused, "its files are incomplete, or belong to another config.json")
        raise ValueError(f"it lacks weights that {name} needs: {_some(missing)}; {cause}")
    if stray := [key for key in unused if _belongs_inside(model, key)]:
        cause = _cause(stray, "its config.json may be another model's")
        raise ValueError(f"it has weights that {name} lacks: {_some(stray)}; {cause}")
    for key, stored, needed in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"its weight {key} is {list(stored)}, and {name} needs {list(needed)}; "
            "its config.json may be another model's"
        )


def check_parts(source: str) -> None:
    """transformers joins some weights from parts, and if one is missing, fails without its name."""
    names = _stored_types(source).keys()
    found = [match.groups() for name in names if (match := _EXPERT.fullmatch(name))]
    layers, experts, parts = ({each[index] for each in found} for index in range(3))
    needed = {"".join(each) for each in product(layers, experts, parts)}
    packed = [match[1] for name in names if (match := _MXFP4_PART.fullmatch(name))]
    needed |= {name + part for name in packed for part in ("_blocks", "_scales")}
    if missing := sorted(needed - names):
        raise WrongWeights(f"it lacks weights: {_some(missing)}; its files are incomplete")


def check_scales(source: str) -> None:
    """transformers takes an 8-bit weight that has no scale for an ordinary one."""
    types = _stored_types(source)

    def has_scale(key: str) -> bool:
        layer = key.removesuffix("weight")
        spellings = (f"{key}_scale_inv", f"{key}_scale", f"{layer}scale", f"{layer}qscale_weight")
        return any(name in types for name in spellings)

    small = [key for key, kind in types.items() if kind in _SCALED_TYPES and "scale" not in key]
    if missing := sorted(f"{key}_scale_inv" for key in small if not has_scale(key)):
        raise WrongWeights(
            f"it lacks weights that scale others: {_some(missing)}; its files are incomplete"
        )


def _stored_types(source: str) -> dict[str, str]:
    """The type of each weight by its name in the files, of which only the headers are read."""
    types: dict[str, str] = {}
    for path in weight_files(source):
        if path.suffix == ".safetensors":
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
                    types |= {name: file.get_slice(name).get_dtype() for name in names}
            except SafetensorError as error:
                raise WrongWeights(f"{path.name} is damaged or cut short ({error})") from None
    return types


def _some(keys: Collection[str]) -> str:
    return next(iter(keys)) + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")


def _cause(keys: Iterable[str], otherwise: str) -> str:
    for key, (pattern, cause) in product(keys, _CAUSES.items()):
        if re.search(pattern, key):
            return cause
    return otherwise


def _belongs_inside(model: Any, key: str) -> bool:
    """Parts beside the model, such as another head or a vision tower, are not missed."""
    if _HARMLESS.search(key):
        return False
    if re.search("lora_", key):
        return True
    config = model.config.get_text_config()
    layer = re.search(r"\.layers\.(\d+)\.", key)
    proposing = getattr(config, "num_nextn_predict_layers", 0) or getattr(
        config, "num_mtp_layers", 0
    )
    if layer and proposing and int(layer[1]) >= config.num_hidden_layers:
        return False  # further layers that propose tokens, for engines that speculate
    first = key.removeprefix(f"{model.base_model_prefix}.").split(".")[0]
    return first in dict(model.base_model.named_children()) or first == "lm_head"
