"""Tiny embedding and reranking models, and workers that serve them."""

import os
import runpy
import secrets
import tempfile
import time
from pathlib import Path

from tests.support.cluster import Process, environment

CONTEXT = 128
PROMPTS = {"query": "Find: ", "document": "Text: "}
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": CONTEXT, "initializer_range": 0.2}


def _save_network(folder, auto_class, kind, padding_side="right", template=None, **config):
    import torch
    from transformers import AutoConfig

    from tests.support.models import byte_tokenizer

    tokenizer = byte_tokenizer(template)
    tokenizer.pad_token, tokenizer.model_max_length = "</s>", CONTEXT
    tokenizer.init_kwargs["padding_side"] = padding_side
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **_SIZES | config)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_embedder(folder, kind="llama", pooling="lasttoken", include_prompt=True, **options):
    """It has a dense layer of 24 outputs, and prompts. A token is a byte."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules
    from transformers import AutoModel

    with tempfile.TemporaryDirectory() as network:
        layers = [
            modules.Transformer(_save_network(network, AutoModel, kind, **options)),
            modules.Pooling(32, pooling, include_prompt=include_prompt),
            modules.Dense(32, 24),
            modules.Normalize(),
        ]
        model = SentenceTransformer(modules=layers, prompts=PROMPTS, device="cpu")
        model.save(str(folder), create_model_card=False)
    return str(folder)


def save_reranker(folder, num_labels=1):
    from transformers import AutoModelForSequenceClassification

    return _save_network(folder, AutoModelForSequenceClassification, "bert", num_labels=num_labels)


def save_causal_reranker(folder):
    """As Qwen3's: a chat template, and the difference of two logits at the last position."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore
    from transformers import AutoModelForCausalLM

    from tests.support.models import CHAT_TEMPLATE

    with tempfile.TemporaryDirectory() as network:
        _save_network(network, AutoModelForCausalLM, "llama", template=CHAT_TEMPLATE)
        layers = [Transformer(network, transformer_task="text-generation"), LogitScore(40, 41)]
        CrossEncoder(modules=layers, device="cpu").save(str(folder), create_model_card=False)
    return str(folder)


class EncoderWorker(Process):
    """`tokenwire worker`, whose passes a test can hold back."""

    def __init__(self, folder, **settings):
        self.name = settings.setdefault("name", f"encoder-{secrets.token_hex(3)}")
        self._gate, self._settings = folder / f"{self.name}.gate", settings
        super().__init__(None, folder / f"{self.name}.log")

    def start(self):
        self.fork(_main, environment(**self._settings), self._gate)

    def allow(self, passes=None):
        """Only so many more passes, or any number."""
        if passes is None:
            self._gate.unlink(missing_ok=True)
        else:
            self._gate.with_suffix(".new").write_text("." * passes)
            self._gate.with_suffix(".new").replace(self._gate)


def _main(env, gate: Path):
    from tokenwire_workers.embedding.model import Encoder

    def gated(self, rows, run=Encoder.run):
        while True:
            try:
                if left := gate.stat().st_size:
                    os.truncate(gate, left - 1)
                    break
            except FileNotFoundError:
                break
            time.sleep(0.005)
        return run(self, rows)

    Encoder.run = gated
    os.chdir(gate.parent)
    os.environ.clear()
    os.environ.update(env)
    runpy.run_module("tokenwire_workers", run_name="__main__")


def add_encoder(cluster, model, wait=True, **settings):
    defaults = {"model": model, "redis_url": cluster.redis.url, "device": "cpu", "threads": 1}
    worker = EncoderWorker(cluster.folder, **defaults | settings)
    cluster.processes.append(worker)
    if wait:
        worker.wait_until(lambda: cluster.info(worker))
    return worker
