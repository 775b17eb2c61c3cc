"""The client and the commands, on a pool with a model of each kind."""

import json

import pytest

from tests.support.commands import tokenwire
from tests.support.encoders import add_encoder, save_embedder, save_reranker
from tokenwire import TokenwireError

TEXTS = ["red", "a longer text", "é"]


def test_each_call_finds_the_model_of_its_kind(cluster):
    folder, gateway = cluster.folder, cluster.add_gateway()
    add_encoder(cluster, save_embedder(folder / "a"), served_name="a-vectors")
    add_encoder(cluster, save_reranker(folder / "b"), served_name="b-ranks")
    cluster.add_worker(aliases="gpt-4o")
    client, url = gateway.client(), gateway.url

    vectors = client.embed(TEXTS)
    for text, vector in zip(TEXTS, vectors, strict=True):
        assert client.embed(text) == [pytest.approx(vector, abs=1e-5)] and len(vector) == 24
    assert client.embed("red", input_type="query") != [pytest.approx(vectors[0], abs=1e-5)]
    ranked = client.rerank("red", TEXTS)
    assert sorted(each["index"] for each in ranked) == [0, 1, 2]
    assert ranked == sorted(ranked, key=lambda each: -each["relevance_score"])
    assert [each["index"] for each in client.rerank("red", TEXTS, top_n=1)] == [ranked[0]["index"]]
    with pytest.raises(TokenwireError, match="tiny"):
        client.embed("red", model="tiny")

    rows = [line.split()[:2] for line in tokenwire("status", url=url).out.splitlines()[2:5]]
    assert rows == [["a-vectors", "embed"], ["b-ranks", "rerank"], ["tiny", "generate"]]
    for flags in ([], ["--model", "gpt-4o"]):
        assert tokenwire("generate", cluster.script("red").prompt, *flags, url=url).out == "red\n"
    assert "no model that generates" in tokenwire("chat", "--model", "a-vectors", url=url).err

    bodies = {
        "/v1/embeddings": {"input": TEXTS},
        "/v2/rerank": {"query": "red", "documents": TEXTS},
    }
    lines = (json.dumps({"custom_id": k, "url": k, "body": body}) for k, body in bodies.items())
    (folder / "in").write_text("\n".join(lines))
    assert not tokenwire("batch", folder / "in", folder / "out", url=url).code
    assert len((folder / "out").read_text().splitlines()) == 2
