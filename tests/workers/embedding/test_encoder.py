"""Encoders against sentence-transformers, in process."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.cluster import wait_for
from tests.support.encoders import save_causal_reranker, save_embedder, save_reranker
from tests.support.models import CHAT_TEMPLATE
from tokenwire.errors import SetupError, TokenwireError
from tokenwire.pieces import Piece
from tokenwire.settings import WorkerSettings
from tokenwire_workers.embedding.batcher import Batcher, passes
from tokenwire_workers.embedding.model import Encoder
from tokenwire_workers.embedding.reader import Row
from tokenwire_workers.embedding.recognition import kind_of

TEXTS = ["a", "Hello, 日本", "http://127.0.0.1/cat.png", " spaces ", "A longer text. " * 5]
MANY = [f"{number} " + "word " * 16 for number in range(7)]  # enough to be run in halves


def load(folder):
    settings = WorkerSettings(_env_file=None, model=folder, device="cpu", threads=2)
    return Encoder(settings, kind_of(folder))


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "llama", "pooling": "lasttoken", "padding_side": "left"},
        {"kind": "llama", "pooling": "lasttoken", "template": CHAT_TEMPLATE},
        {"kind": "bert", "pooling": "cls"},
        {"kind": "t5", "pooling": "mean", "d_kv": 8, "d_ff": 64, "num_decoder_layers": 1},
        {"kind": "bert", "pooling": "mean", "include_prompt": False},
    ],
    ids=lambda options: "-".join([options["kind"], options["pooling"], *list(options)[2:3]]),
)
def test_a_padded_pass_gives_each_input_the_vector_that_it_has_alone(tmp_path, options):
    folder = save_embedder(tmp_path, **options)
    encoder, library = load(folder), SentenceTransformer(folder, device="cpu")
    for texts in (TEXTS, MANY):
        rows = encoder.reader.read(Piece(inputs=texts, input_type="query", truncation="auto"))
        expected = library.encode_query(texts, batch_size=1)
        np.testing.assert_allclose(encoder.run(rows), expected, atol=1e-5)


def test_a_documents_prompt_may_be_named_passage(tmp_path):
    folder, file = save_embedder(tmp_path), tmp_path / "config_sentence_transformers.json"
    file.write_text(file.read_text().replace('"document"', '"passage"'))
    encoder, library = load(folder), SentenceTransformer(folder, device="cpu")
    rows = encoder.reader.read(Piece(inputs=TEXTS, input_type="document"))
    expected = library.encode(TEXTS, prompt_name="passage")
    np.testing.assert_allclose(encoder.run(rows), expected, atol=1e-5)


def test_a_reranker_that_is_a_language_model_gives_the_librarys_logits(tmp_path):
    folder, texts = save_causal_reranker(tmp_path), [*TEXTS, "Too long. " * 30]
    pairs, encoder = [("Which?", text) for text in texts], load(folder)
    expected = CrossEncoder(folder).predict(pairs, batch_size=1, activation_fn=torch.nn.Identity())
    rows = encoder.reader.read(Piece(inputs=texts, query="Which?", truncation="auto"))
    np.testing.assert_allclose(encoder.run(rows)[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("stated", "taken", "refused"),
    [
        ({"is_matryoshka": True}, [1, 9, 24], {25: "has at most 24"}),
        ({"matryoshka_dimensions": [8, 16]}, [8, 24], {9: "was trained for 8, 16, got 9"}),
    ],
)
def test_dimensions_are_those_that_a_checkpoint_states(tmp_path, stated, taken, refused):
    folder = save_embedder(tmp_path, **stated)
    encoder, library = load(folder), SentenceTransformer(folder, device="cpu")
    whole = encoder.run(encoder.reader.read(Piece(inputs=TEXTS)))
    for size in taken:
        encoder.check(Piece(inputs=TEXTS, dimensions=size))
        expected = library.encode(TEXTS, truncate_dim=size, normalize_embeddings=True)
        np.testing.assert_allclose(encoder.shorten(whole, size), expected, atol=1e-4)
    for size, cause in refused.items():
        with pytest.raises(TokenwireError, match=cause):
            encoder.check(Piece(inputs=TEXTS, dimensions=size))


def test_a_call_has_a_limit_on_its_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenwire.pieces.TOKENS", 1000)
    reader = load(save_reranker(tmp_path)).reader
    with pytest.raises(TokenwireError, match="at most 1000 tokens in all, and its first 32 have"):
        reader.read(Piece(inputs=["a" * 50] * 2000, query="b"))


def test_a_checkpoint_that_would_give_wrong_values_is_refused(tmp_path):
    with pytest.raises(SetupError, match="it has 3 labels"):
        load(save_reranker(tmp_path / "classifier", num_labels=3))
    folder = save_embedder(tmp_path / "torn")
    weights = load_file(file := f"{folder}/model.safetensors")
    save_file({name: each for name, each in weights.items() if name != "norm.weight"}, file)
    with pytest.raises(SetupError, match=r"lack 1 weights, such as norm\.weight"):
        load(folder)
    sparse = json.dumps({"model_type": "SparseEncoder"})
    (tmp_path / "torn/config_sentence_transformers.json").write_text(sparse)
    with pytest.raises(SetupError, match="it is a SparseEncoder"):
        load(folder)


@pytest.mark.process
def test_a_worker_that_generates_imports_no_sentence_transformers(model_folder):
    program = (
        "import sys; sys.modules['sentence_transformers'] = sys.modules['torch'] = None\n"
        "import tokenwire_workers.service.worker\n"
        "from tokenwire_workers.embedding.recognition import kind_of\n"
        "print(kind_of(sys.argv[1]))"
    )
    said = subprocess.check_output([sys.executable, "-c", program, model_folder()], text=True)
    assert said == "generate\n"


def row(length, id=1, task=None):
    return Row({"input_ids": [id] * length}, (("task", task),))


def test_passes_are_of_like_rows_within_the_budget():
    rows = [row(100), row(10), row(11), row(100), row(100), row(10, task="query"), row(900)]
    assert sorted(passes(rows, 240)) == [[0, 3], [1, 2], [4], [5], [6]]


def test_callers_share_a_pass_and_only_the_one_that_breaks_it_fails():
    opened, seen = Event(), []

    def run(rows):
        seen.append(ids := [each.tokens["input_ids"][0] for each in rows])
        opened.wait()
        if 13 in ids:
            raise ValueError("unlucky")
        return np.array(ids)[:, None]

    encoder = SimpleNamespace(run=run, slots=8, size=1, pass_tokens=100, is_sound=lambda: True)
    batcher = Batcher(encoder)
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(batcher.compute, [row(5, 1)])]
        wait_for(lambda: seen)
        calls += [threads.submit(batcher.compute, [row(5, id)]) for id in (2, 13, 3)]
        wait_for(lambda: len(batcher._waiting) == 3)
        opened.set()
    assert sorted(seen[1]) == [2, 3, 13]
    assert calls.pop(2).exception().code == "engine_error"
    assert [call.result().item() for call in calls] == [1, 2, 3]
