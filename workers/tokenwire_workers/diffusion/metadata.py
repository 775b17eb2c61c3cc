"""A diffusion model's config and tokenizer, read as those of the stock class with its layers."""

from typing import Any

from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    Qwen2Tokenizer,
)

from tokenwire_workers.diffusion import llada
from tokenwire_workers.diffusion.families import DREAM, LLADA, Family
from tokenwire_workers.loading.metadata import ModelMetadata

_REMOTE_FIELDS = {"model_type", "architectures", "auto_map"}
# Without it, a model that was never taught to write soon says one thing over and over.
_MASKED_LM_PENALTY = 1.3


class DiffusionMetadata(ModelMetadata):
    """Reads a family's files with no remote code, and adds the defaults that suit diffusion."""

    def __init__(self, name: str, family: Family, max_context: int | None = None) -> None:
        self._family = family
        super().__init__(name, max_context)
        defaults = {"temperature": 0.0}
        if family.masked_lm:
            self.closing_id = self.tokenizer.sep_token_id
            defaults["repetition_penalty"] = _MASKED_LM_PENALTY
        stated = self._generation_config.to_diff_dict()
        self.sampling_defaults |= {key: defaults[key] for key in defaults.keys() - stated.keys()}

    def _read_config(self) -> Any:
        fields = PreTrainedConfig.get_config_dict(self.source)[0]
        stock = self._family.stock_model or str(fields.get("model_type"))
        if stock not in CONFIG_MAPPING:
            raise ValueError(f"transformers has no model type {stock!r}; see --stock-model")
        if self._family.name == LLADA.name:
            fields = llada.as_llama(fields)
        fields = {name: value for name, value in fields.items() if name not in _REMOTE_FIELDS}
        return AutoConfig.for_model(stock, **fields)

    def _read_tokenizer(self) -> Any:
        if self._family.name == DREAM.name:  # it names a class of its own, which is Qwen2's
            return Qwen2Tokenizer.from_pretrained(self.source)
        # A blank config leaves the class to the tokenizer's files, not to the stand-in model.
        config = PreTrainedConfig() if self._family.stock_model else self.config
        return AutoTokenizer.from_pretrained(self.source, config=config, trust_remote_code=False)

    def _read_generation_config(self) -> Any:
        if not self._family.masked_lm:
            return super()._read_generation_config()
        try:
            return GenerationConfig.from_pretrained(self.source)
        except OSError:
            return GenerationConfig()
