"""Tells a model's kind from its small files, so that one which generates loads nothing more."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from tokenwire.errors import SetupError
from tokenwire.jobs import Kind
from tokenwire_workers.loading.metadata import source_of

_KINDS: dict[str, Kind] = {"SentenceTransformer": "embed", "CrossEncoder": "rerank"}


def kind_of(name: str) -> Kind:
    if read_json(name, "modules.json"):
        config = read_json(name, "config_sentence_transformers.json") or {}
        if (saved_as := config.get("model_type", "SentenceTransformer")) not in _KINDS:
            raise SetupError(f"can't load model {name}: it is a {saved_as}, not a dense embedder")
        return _KINDS[saved_as]
    config = read_json(name, "config.json") or {}
    return (
        "rerank" if "ForSequenceClassification" in str(config.get("architectures")) else "generate"
    )


def read_json(name: str, file: str) -> Any:
    """None if the model has no such file, or can't be found."""
    try:
        path = cached_file(source_of(name), file)
    except (OSError, ValueError):
        return None
    try:
        return json.loads(Path(path).read_bytes()) if path else None
    except ValueError as error:
        raise SetupError(f"can't load model {name}: {file} is not valid JSON: {error}") from None
