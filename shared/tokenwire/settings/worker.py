"""The settings of `tokenwire worker`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import NoDecode

from tokenwire.settings.base import (
    CommaList,
    Count,
    Seconds,
    ServiceSettings,
    Settings,
    split_commas,
)
from tokenwire.settings.upstream import UpstreamSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _false_is_off(value: Any) -> Any:
    """YAML reads a bare `off` as false, which is what Helm then passes on."""
    return "off" if str(value).strip().lower() == "false" else value


class HardwareSettings(Settings):
    """The device, and how much of it a worker may use."""

    device: str = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    quantize: Annotated[Literal["int8", "off"], BeforeValidator(_false_is_off)] = "off"
    threads: Count | None = None
    max_batch: Count | None = None
    cache_mb: Annotated[float, Field(gt=0)] | None = None
    gpu_locks: Path | None = None
    split_context: bool | None = None
    # Set by `up`: this worker's index, and how many workers share the machine.
    place: Annotated[tuple[int, int], NoDecode, BeforeValidator(split_commas)] = (0, 1)


class DiffusionSettings(Settings):
    """How a diffusion model is recognised and decoded."""

    diffusion: Literal["auto", "full", "block-causal"] = "auto"
    stock_model: str | None = None
    mask_id: Annotated[int, Field(ge=0)] | None = None
    shift_logits: bool | None = None
    block_size: Count | None = None
    threshold: Annotated[float, Field(ge=0)] = 0.9
    look_ahead: Annotated[int, Field(ge=0)] | None = None
    block_cache: bool = True
    pass_tokens: Count | None = None


class WorkerSettings(ServiceSettings, HardwareSettings, DiffusionSettings, UpstreamSettings):
    """Which model a worker serves, and how."""

    model: CommaList = Field([DEFAULT_MODEL], min_length=1)
    served_name: str | None = None
    aliases: CommaList = Field([])
    name: str | None = None
    images: Annotated[Literal["auto", "off"], BeforeValidator(_false_is_off)] = "auto"
    truncation: Literal["auto", "disabled"] = "disabled"  # of inputs to embed or rerank
    backend: Literal["auto", "fused", "batched", "plain"] = "auto"
    cuda_graphs: bool = True
    speculation: Annotated[Literal["auto", "off"], BeforeValidator(_false_is_off)] = "auto"
    max_context: Annotated[int, Field(ge=2)] | None = None
    prefill_tokens: Count | None = None
    chat_template: str | None = None
    reply_format: str = "auto"
    hang_timeout: Seconds = 120
    health_file: Path | None = None
