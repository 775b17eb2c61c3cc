"""A model's config, tokenizer and defaults, read from the hub or a folder without its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.utils.hub import cached_file

from tokenwire.errors import SetupError
from tokenwire_workers.loading.config import config_digest, stated_context

_UNBOUNDED_CONTEXT = 8192  # for models that state no limit, such as recurrent ones
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def source_of(name: str) -> str:
    """What transformers is given for a hub name or a folder."""
    return str(Path(name).expanduser()) if name.startswith("~") else name


class ModelMetadata:
    """All that turning requests into ids, and ids into text, needs to know about a model."""

    closing_id: int | None = None  # a token that must end every text that the model reads

    def __init__(self, name: str, max_context: int | None = None) -> None:
        self.name = name
        self.source = source_of(name)
        with self.explain_errors():
            self.config = self._read_config()
            self.tokenizer = self._read_tokenizer()
            if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
                raise ValueError("it has no tokenizer files")
            self.tokenizer.chat_template = self.tokenizer.chat_template or self._read_template()
            self._generation_config = self._read_generation_config()
            text_config = self.config.get_text_config()
            self.vocab_size: int = text_config.vocab_size
            config_file = PreTrainedConfig.get_config_dict(self.source)[0]
        limits = [limit for limit in (stated_context(text_config), max_context) if limit]
        self.context = min(limits, default=_UNBOUNDED_CONTEXT)
        self.eos_ids = _eos_ids(self._generation_config, self.tokenizer)
        self.config_digest = config_digest(config_file, self.eos_ids)
        self.sampling_defaults = _sampling_defaults(self._generation_config)

    def _read_config(self) -> Any:
        return AutoConfig.from_pretrained(self.source, trust_remote_code=False)

    def _read_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)

    def _read_template(self) -> str | None:
        """A vision checkpoint may keep its chat template with its processor."""
        if self.config.get_text_config() is self.config:
            return None
        try:
            path = cached_file(self.source, "chat_template.json")
        except OSError:
            return None
        return json.loads(Path(path).read_bytes())["chat_template"] if path else None

    def _read_generation_config(self) -> Any:
        try:
            return GenerationConfig.from_pretrained(self.source)
        except OSError as error:
            if isinstance(cause := error.__context__, ValueError):
                raise ValueError(f"generation_config.json is not valid JSON: {cause}") from None
            # What transformers does on loading weights. Its private flag skips the model's fields.
            return GenerationConfig.from_pretrained(
                self.source, config_file_name="config.json", _from_model_config=True
            )

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Turn any failure to read the model's files into a `SetupError` that says why."""
        try:
            yield
        except Exception as error:  # transformers, the hub and safetensors each have their own
            raise SetupError(f"can't load model {self.name}: {self._reason(error)}") from None

    def _reason(self, error: BaseException) -> str:
        folder, cause = Path(self.source), error.__cause__ or error.__context__
        only_gguf = any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors"))
        if only_gguf or self.source.lower().endswith("gguf"):
            return (
                "it is GGUF; run it in llama-server, and give that as --upstream, with the model "
                "that it was made from as --model"
            )
        if folder.is_dir():
            if not (folder / "config.json").exists():
                adapter = (folder / "adapter_config.json").exists()
                advice = ", only an adapter; merge it with PEFT's merge_and_unload()"
                return "the folder has no config.json" + (advice if adapter else "")
        elif isinstance(cause, GatedRepoError):
            return "it is gated; ask for access on the hub and set HF_TOKEN"
        elif isinstance(cause, HFValidationError) or isinstance(error, HFValidationError):
            return "no such folder, and not a valid hub name"
        elif isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            return "no such folder, and the hub has no such model or needs HF_TOKEN for it"
        if isinstance(error, MemoryError):
            return "it doesn't fit in this machine's memory"
        return (str(error).strip() or type(error).__name__).splitlines()[0][:500]


def _eos_ids(generation_config: Any, tokenizer: Any) -> frozenset[int]:
    stated = generation_config.eos_token_id
    ids = stated if isinstance(stated, list) else [stated]
    return frozenset(token for token in (*ids, tokenizer.eos_token_id) if token is not None)


def _sampling_defaults(generation_config: Any) -> dict[str, Any]:
    stated = generation_config.to_diff_dict()
    defaults = {name: stated.get(name, neutral) for name, neutral in _SAMPLING.items()}
    return defaults | ({"temperature": 0.0} if stated.get("do_sample") is False else {})
