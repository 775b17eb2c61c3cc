"""Loads a diffusion model into the stock class that has its layers, with no remote code."""

from typing import Any

from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    Qwen2Tokenizer,
)

from tokenwire.errors import SetupError
from tokenwire_workers.diffusion import llada
from tokenwire_workers.diffusion.families import DREAM, LLADA, Family
from tokenwire_workers.loading.checkpoint import Checkpoint
from tokenwire_workers.loading.hardware import is_quantised
from tokenwire_workers.loading.metadata import ModelMetadata
from tokenwire_workers.loading.weights import check_report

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
        try:
            return GenerationConfig.from_pretrained(self.source)
        except OSError as error:
            is_absent = not isinstance(error.__context__, ValueError)
        is_blank = is_absent and self._family.masked_lm
        return GenerationConfig() if is_blank else super()._read_generation_config()


class DiffusionCheckpoint(Checkpoint):
    """A diffusion model's weights, its mask token, and the tokens that it must never write."""

    def __init__(self, name: str, family: Family, max_context: int | None = None) -> None:
        self.family = family
        super().__init__(DiffusionMetadata(name, family, max_context))
        self.mask_id = self._find_mask()
        self.banned = {self.mask_id}
        if family.masked_lm:
            self._fit_masked_lm()
        # A worker that cuts blocks elsewhere could not take up another's reply.
        self.fingerprint += f"-{family.block_size}-{family.block_causal:d}"

    def _read_model(self) -> Any:
        loader: Any = AutoModelForMaskedLM if self.family.masked_lm else AutoModelForCausalLM
        model, report = loader.from_pretrained(
            self.metadata.source,
            config=self.metadata.config,
            dtype="auto",
            key_mapping=llada.WEIGHT_NAMES if self.family.name == LLADA.name else None,
            output_loading_info=True,
            trust_remote_code=False,
        )
        if is_quantised(model):
            raise ValueError("a diffusion model can't be run quantised; use an unquantised copy")
        check_report(model, report)
        unused = sorted(report["unexpected_keys"])
        if unused and not self.family.masked_lm:  # its other heads, such as the pooler, may go
            raise ValueError(f"it has weights that {type(model).__name__} lacks: {unused[0]}")
        return model

    def _find_mask(self) -> int:
        metadata = self.metadata
        named = metadata.tokenizer.get_vocab().get("<|mask|>")
        known = (self.family.mask_id, metadata.tokenizer.mask_token_id, named)
        mask: int | None = next((each for each in known if each is not None), None)
        if mask is None:
            raise SetupError(f"--mask-id: needed, since {metadata.name} names no mask token")
        if mask >= metadata.vocab_size:
            raise SetupError(f"--mask-id: ids go from 0 to {metadata.vocab_size - 1}, got {mask}")
        return mask

    def _fit_masked_lm(self) -> None:
        """It has only seen whole texts, with a separator last and no special token inside."""
        metadata = self.metadata
        if self.family.block_causal:
            raise SetupError(
                f"--diffusion: {metadata.name} is a masked LM, which has full attention"
            )
        may_end = metadata.eos_ids - {metadata.closing_id}
        self.banned |= set(metadata.tokenizer.all_special_ids) - may_end
        embeddings = getattr(self._model.base_model, "embeddings", None)
        table = getattr(embeddings, "position_embeddings", None)
        if table is not None and table.padding_idx is not None:  # RoBERTa counts from after it
            metadata.context = min(metadata.context, table.num_embeddings - table.padding_idx - 1)
        if metadata.closing_id is not None:
            metadata.context -= 1
