"""Loads a model's weights into its stock transformers class."""

import hashlib
import json
import zlib
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tokenwire_workers.loading.metadata import ModelMetadata


class Checkpoint:
    """Holds a model's weights until a back end takes them, and a fingerprint that names them."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self.metadata = metadata
        self._model: Any = self._load()
        self.fingerprint = _fingerprint(self._model, metadata.tokenizer)

    def take_model(self) -> Any:
        """The stock model on the CPU, in the checkpoint's type. The caller may take it apart."""
        model, self._model = self._model, None
        return self._load() if model is None else model

    def _read_model(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(
            self.metadata.source, dtype="auto", trust_remote_code=False
        )

    def _load(self) -> Any:
        with self.metadata.explain_errors():
            model = self._read_model()
        for module in model.modules():
            # Gemma's was rounded to the checkpoint's type, which may not be the one computed in.
            if hasattr(module, "scalar_embed_scale"):
                module.embed_scale = torch.tensor(module.scalar_embed_scale)
        return model.eval().requires_grad_(False)


def _fingerprint(model: Any, tokenizer: Any) -> str:
    digest = hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode())
    for parameter in model.parameters():
        data = parameter.detach().contiguous().view(-1).view(torch.uint8).numpy()
        digest.update(zlib.crc32(data.data).to_bytes(4))
    return digest.hexdigest()[:32]
