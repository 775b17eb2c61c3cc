"""Loads a model, its tokenizer and its defaults from the hub or a folder."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tokenwire.errors import SetupError

_UNBOUNDED_CONTEXT = 8192  # for models that state no limit, such as recurrent ones
_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class Checkpoint:
    closing_id: int | None = None  # a token that must end every text that the model reads

    def __init__(self, name: str, max_context: int | None = None) -> None:
        self.name = name
        self._source = str(Path(name).expanduser()) if name.startswith("~") else name
        with self._explained():
            config = self._read_config()
            self.tokenizer = self._read_tokenizer()
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise SetupError(f"can't load model {name}: it has no tokenizer files")
        model = self._load()
        self._model: Any = model
        config = config.get_text_config()
        self.vocab_size: int = config.vocab_size
        stated = [getattr(config, field, None) for field in _CONTEXT_FIELDS]
        limits = [int(limit) for limit in (*stated, max_context) if limit and limit > 0]
        self.context = min(limits, default=_UNBOUNDED_CONTEXT)
        self.eos_ids = _eos_ids(model.generation_config, self.tokenizer)
        self.sampling_defaults = _sampling_defaults(model.generation_config)
        self.fingerprint = _fingerprint(model, self.tokenizer)

    def take_model(self) -> Any:
        """The stock model on the CPU, in the checkpoint's type. The caller may take it apart."""
        model, self._model = self._model, None
        return self._load() if model is None else model

    def _read_config(self) -> Any:
        return AutoConfig.from_pretrained(self._source, trust_remote_code=False)

    def _read_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)

    def _read_model(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(
            self._source, dtype="auto", trust_remote_code=False
        )

    def _load(self) -> Any:
        with self._explained():
            model = self._read_model()
        for module in model.modules():
            # Gemma's was rounded to the checkpoint's type, which may not be the one computed in.
            if hasattr(module, "scalar_embed_scale"):
                module.embed_scale = torch.tensor(module.scalar_embed_scale)
        return model.eval().requires_grad_(False)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers, the hub and safetensors each have their own
            raise SetupError(f"can't load model {self.name}: {self._reason(error)}") from None

    def _reason(self, error: BaseException) -> str:
        folder, cause = Path(self._source), error.__cause__ or error.__context__
        if folder.is_dir():
            if not (folder / "config.json").exists():
                return "the folder has no config.json"
        elif isinstance(cause, GatedRepoError):
            return "it is gated; ask for access on the hub and set HF_TOKEN"
        elif isinstance(cause, HFValidationError) or isinstance(error, HFValidationError):
            return "no such folder, and not a valid hub name"
        elif isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            return "no such folder, and the hub has no such model or needs HF_TOKEN for it"
        return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def _eos_ids(generation_config: Any, tokenizer: Any) -> frozenset[int]:
    stated = generation_config.eos_token_id
    ids = stated if isinstance(stated, list) else [stated]
    return frozenset(token for token in (*ids, tokenizer.eos_token_id) if token is not None)


def _sampling_defaults(generation_config: Any) -> dict[str, Any]:
    stated = generation_config.to_diff_dict()
    defaults = {name: stated.get(name, neutral) for name, neutral in _SAMPLING.items()}
    return defaults | ({"temperature": 0.0} if stated.get("do_sample") is False else {})


def _fingerprint(model: Any, tokenizer: Any) -> str:
    digest = hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode())
    for parameter in model.parameters():
        data = parameter.detach().contiguous().view(-1).view(torch.uint8).numpy()
        digest.update(zlib.crc32(data.data).to_bytes(4))
    return digest.hexdigest()[:32]
