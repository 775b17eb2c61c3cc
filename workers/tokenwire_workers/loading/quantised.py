"""Loads a quantised checkpoint through transformers' own quantiser, or says what to do instead."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.quantizers.auto import AutoHfQuantizer

from tokenwire_workers.loading.weights import WrongWeights

_EXPANDED_OFF_CUDA = {"fp8", "mxfp4"}  # transformers can turn these back into ordinary weights

log = logging.getLogger(__name__)


def quantisation_of(config: Any) -> dict[str, Any] | None:
    stated = (getattr(c, "quantization_config", None) for c in (config, config.get_text_config()))
    return next(filter(None, stated), None)


def is_expanded(config: Any, device: torch.device) -> bool:
    method = (quantisation_of(config) or {}).get("quant_method")
    return method in _EXPANDED_OFF_CUDA and device.type != "cuda"


@contextmanager
def quantiser_options(config: Any, device: torch.device) -> Iterator[dict[str, Any]]:
    """More arguments for `from_pretrained`. A failure inside is put down to the quantiser."""
    quantisation = quantisation_of(config)
    if quantisation is None:
        yield {}
        return
    method = quantisation.get("quant_method") or "a method that its config doesn't name"
    try:
        if not AutoHfQuantizer.supports_quant_method(quantisation):  # it would be passed over
            raise ValueError("it has no such quantiser")
        if is_expanded(config, device):
            log.info("expanding %s weights to 16 bits, since their kernels are for CUDA", method)
            expanded = copy.deepcopy(config)
            expanded.quantization_config = quantisation | {"dequantize": True}
            yield {"config": expanded}
        else:
            yield {"device_map": device}
    except (MemoryError, torch.OutOfMemoryError, WrongWeights):
        raise
    except Exception as error:  # each quantiser has its own
        reason = " ".join(str(error).split())[:200]
        raise ValueError(
            f"it is quantised with {method}, which transformers can't run here ({reason}); "
            "use an unquantised copy, or run it in vLLM or llama-server with --upstream"
        ) from None
