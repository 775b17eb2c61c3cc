"""Embedding and reranking through a whole pool, with the SDKs that users have."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import cohere
import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.cluster import Cluster, environment, wait_for
from tests.support.encoders import CONTEXT, add_encoder, save_embedder, save_reranker
from tests.support.installs import as_its_reader
from tests.support.teams import Receiver, log_lines, metric, mint, using
from tests.support.traces import export_to, spans_at
from tokenwire.bus import keys
from tokenwire.bus.messages import MAX_STRIKES

NAMES = ("shop", "lab", "few", "poor", "kill", "chat", "gone")
KEYS = {name: name + "-0123456789abcdef0123456789" for name in NAMES}
POLICIES = {
    "few": "requests_per_minute = 2\nmax_open = 1",
    "poor": "tokens_per_day = 100",
    "chat": 'models = ["tiny"]',
}
SHOP = KEYS["shop"]


def documents(count):
    return [f"Confidential {number} é" + " text" * (number * 7 % 17) for number in range(count)]


@pytest.fixture(scope="module")
def standing(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("embeddings")
    tables = (f'[{name}]\nkeys = ["{KEYS[name]}"]\n{POLICIES.get(name, "")}\n' for name in KEYS)
    (folder / "keys.toml").write_text("".join(tables))
    with Receiver() as receiver, Cluster(folder, model_folder()) as pool:
        pool.receiver = receiver
        pool.embedder = save_embedder(folder / "embedder")
        pool.reranker = save_reranker(folder / "reranker")
        ranker = add_encoder(pool, pool.reranker, False, served_name="ranks", truncation="auto")
        with patch.dict(os.environ, export_to(receiver)):
            pool.worker = add_encoder(pool, pool.embedder, False, served_name="vectors")
            pool.gateway = pool.add_gateway(keys_file=folder / "keys.toml", log_format="json")
        pool.add_worker()
        pool.library = SentenceTransformer(pool.embedder, device="cpu")
        for worker in (pool.worker, ranker):
            worker.wait_until(lambda worker=worker: pool.info(worker))
        yield pool


@pytest.fixture
def pool(standing):
    yield standing
    standing.worker.allow()
    assert "Traceback" not in standing.gateway.output + standing.worker.output


def sdk(pool, key=SHOP):
    return openai.OpenAI(base_url=f"{pool.gateway.url}/v1", api_key=key, max_retries=0)


def post(pool, path="/v1/embeddings", key=SHOP, **body):
    return pool.gateway.http.post(path, json=body, headers=using(key))


def vectors(answer):
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data])


def used(pool, key):
    rows = pool.gateway.http.get("/v1/usage", headers=using(KEYS[key])).json()["data"]
    return [(row["subject"], row["model"], row["requests"], row["prompt_tokens"]) for row in rows]


def tokens_of(texts):
    return sum(1 + len(text.encode()) for text in texts)


def pieces_in_redis(pool):
    return pool.redis.client.keys("*embed_*") + pool.redis.client.keys("*rerank_*")


@pytest.mark.parametrize("count", [1, 5, 300])
@pytest.mark.parametrize("input_type", [None, "query", "document"])
def test_vectors_are_the_librarys_in_order(pool, count, input_type):
    texts = documents(count)
    answer = sdk(pool).embeddings.create(
        model="vectors", input=texts, extra_body={"input_type": input_type}
    )
    encode = getattr(pool.library, f"encode_{input_type}" if input_type else "encode")
    np.testing.assert_allclose(vectors(answer), encode(texts), atol=1e-5)
    assert answer.usage.total_tokens == tokens_of(texts) + (6 * count if input_type else 0)


def test_floats_are_the_same_vector_and_the_only_model_of_the_kind_is_taken(pool):
    answer = post(pool, input="Hello").json()
    assert answer["model"] == "vectors"
    np.testing.assert_allclose(
        answer["data"][0]["embedding"], pool.library.encode("Hello"), 0, 1e-5
    )
    assert post(pool, "/v1/rerank", query="a", documents=["b"]).json()["model"] == "ranks"
    assert post(pool, "/v1/completions", prompt="a", max_tokens=1).json()["model"] == "tiny"


@pytest.mark.parametrize("client", [cohere.Client, cohere.ClientV2])
def test_order_and_scores_are_the_librarys(pool, client):
    texts = [*documents(60), "long " * 100]  # which this worker's setting lets be cut
    scores = CrossEncoder(pool.reranker, device="cpu").predict(
        [("Which?", text) for text in texts], activation_fn=torch.sigmoid
    )
    ask = client(api_key=SHOP, base_url=pool.gateway.url).rerank
    results = ask(model="ranks", query="Which?", documents=texts).results
    assert [each.index for each in results] == list(np.argsort(-scores))
    assert [each.relevance_score for each in results] == pytest.approx(
        sorted(scores, reverse=True), abs=1e-5
    )
    options = {"top_n": 2, "return_documents": True, "documents": [{"text": t} for t in texts]}
    best = post(pool, "/v1/rerank", query="Which?", **options).json()["results"]
    assert [each["document"]["text"] for each in best] == [texts[r.index] for r in results[:2]]


def test_models_and_status_name_each_kind(pool):
    kinds = {"ranks": "rerank", "tiny": "generate", "vectors": "embed"}
    assert {model.id: model.kind for model in sdk(pool).models.list()} == kinds
    status = pool.gateway.http.get("/v1/status", headers=using(SHOP)).json()
    assert {model["model"]: model["kind"] for model in status["models"]} == kinds


CHAT = {"model": "vectors", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
RERANK = {"query": "a", "documents": ["b"]}
TOO_LONG = f"has 201 tokens, and the limit is {CONTEXT}"
REFUSED = [
    ("/v1/embeddings", {"input": [1, 2]}, "check_embedding_ctx_length=False"),
    ("/v1/embeddings", {"input": [[1] * 100] * 1000}, "check_embedding_ctx_length=False"),
    ("/v1/embeddings", {"input": ["a", "b" * 200]}, f"input.1: {TOO_LONG}"),
    ("/v1/embeddings", {"input": [*documents(200), "b" * 200]}, f"input.200: {TOO_LONG}"),
    ("/v1/embeddings", {"input": "a", "dimensions": 8}, "dimensions: vectors was not trained"),
    ("/v1/embeddings", {"input": ["a", ""]}, "input.1: string should have at least 1"),
    ("/v1/embeddings", {"input": []}, "input: list should have at least 1"),
    ("/v1/embeddings", {"input": ["a"] * 2049}, "input: list should have at most 2048"),
    ("/v1/embeddings", {"input": "a", "model": "tiny"}, "'tiny' is a model that generates"),
    ("/v1/embeddings", {"input": "a", "model": "ranks"}, "'ranks' is a reranking model"),
    ("/v2/rerank", {**RERANK, "model": "vectors"}, "'vectors' is an embedding model"),
    ("/v2/rerank", {**RERANK, "max_tokens_per_doc": 9}, "max_tokens_per_doc: not supported"),
    ("/v1/rerank", {**RERANK, "rank_fields": ["title"]}, "rank_fields.0: input should be 'text'"),
    (
        "/v1/rerank",
        {"query": "a", "documents": [{"text": "b", "to": "c"}], "rank_fields": ["text", "to"]},
        "rank_fields.1: input should be 'text'",
    ),
    (
        "/v1/rerank",
        {"query": "a", "documents": ["b", "c" * 200], "truncation": "disabled"},
        "documents.1: has 201 tokens with the query",
    ),
    ("/v1/chat/completions", CHAT, "'vectors' is an embedding model, for /v1/embeddings"),
    ("/v1/messages", CHAT, "'vectors' is an embedding model"),
    ("/v1/messages/count_tokens", CHAT, "'vectors' is an embedding model"),
    ("/v1/generations", CHAT, "'vectors' is an embedding model"),
    ("/v1/completions", {"model": "ranks", "prompt": "a"}, "'ranks' is a reranking model"),
    ("/v1/responses", {"model": "ranks", "input": "a"}, "'ranks' is a reranking model"),
]


@pytest.mark.parametrize(("path", "body", "cause"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_refusal_names_its_cause_and_leaves_nothing(pool, path, body, cause):
    answer = post(pool, path, **body)
    assert answer.status_code == 400
    assert cause in answer.json()["error"]["message"]
    assert not pieces_in_redis(pool)


def test_truncation_cuts_as_the_library_does(pool):
    text = "A long text. " * 30
    answer = sdk(pool).embeddings.create(
        model="vectors", input=text, extra_body={"truncation": "auto"}
    )
    np.testing.assert_allclose(vectors(answer)[0], pool.library.encode(text), atol=1e-5)
    assert answer.usage.prompt_tokens == CONTEXT


def test_a_call_in_many_pieces_is_one_request(pool):
    texts = documents(200)
    series = 'finished_total{model="vectors",reason="computed"}'
    assert post(pool, input="a").is_success
    before = metric(pool.gateway, series)
    statuses = [post(pool, key=KEYS["few"], input=texts).status_code for _ in range(3)]
    assert statuses == [200, 200, 429]
    assert used(pool, "few") == [(None, "vectors", 2, 2 * tokens_of(texts))]
    wait_for(lambda: metric(pool.gateway, series) == before + 2)
    wait_for(lambda: len(log_lines(pool.gateway, key="few", route="/v1/embeddings")) == 3)
    assert "Confidential" not in pool.gateway.output + pool.worker.output


def test_budgets_policies_and_claims_hold(pool):
    token = mint(pool.gateway, KEYS["poor"], "ann", models=["vectors"])
    assert post(pool, "/v1/rerank", token, model="ranks", **RERANK).status_code == 403
    assert post(pool, key=token, input=documents(200)).is_success  # it is not cut off half way
    assert used(pool, "poor") == [("ann", "vectors", 1, tokens_of(documents(200)))]
    assert "100 tokens a day" in post(pool, key=token, input="a").text
    assert post(pool, key=KEYS["chat"], model="vectors", input="a").status_code == 403
    assert post(pool, key="wrong", input="a").status_code == 401


def test_a_call_is_one_trace_with_a_span_for_each_piece(pool):
    trace = "0af7651916cd43dd8448eb211c80319c"
    headers = using(SHOP) | {"traceparent": f"00-{trace}-b7ad6b7169203331-01"}
    answer = pool.gateway.http.post(
        "/v1/embeddings", json={"input": documents(200)}, headers=headers
    )

    def tokens():
        spans = (span for span in spans_at(pool.receiver) if span.trace == trace)
        own = [span for span in spans if span.name == "embeddings vectors"]
        return sum(span.values["gen_ai.usage.input_tokens"] for span in own)

    wait_for(lambda: tokens() == answer.json()["usage"]["prompt_tokens"])


def running(pool):
    return [a for a in pool.open_addresses() if pool.redis.client.hget(keys.RECORD + a, "part")]


def test_another_keys_query_waits_for_one_pass_of_a_large_call(pool):
    with ThreadPoolExecutor() as threads:
        pool.worker.allow(0)
        large = threads.submit(post, pool, input=documents(2048))
        wait_for(lambda: len(running(pool)) == pool.info(pool.worker).busy == 2)
        query = threads.submit(post, pool, key=KEYS["lab"], input="Which?")
        wait_for(lambda: pool.info(pool.worker).busy == 3)
        pool.worker.allow(2)  # the one that had begun, and the query's
        assert query.result(30).is_success
        assert not large.done()
        pool.worker.allow()
        assert len(large.result().json()["data"]) == 2048


def test_a_hang_up_stops_the_rest(pool):
    body = json.dumps({"input": documents(500)}).encode()
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n"
    pool.worker.allow(0)
    with socket.create_connection(("127.0.0.1", pool.gateway.port)) as client:
        client.sendall(f"{head}Authorization: Bearer {KEYS['gone']}\r\n\r\n".encode() + body)
        wait_for(lambda: len(running(pool)) == 2)
    wait_for(lambda: not pieces_in_redis(pool))
    pool.worker.allow()
    pool.wait_until_idle()
    assert used(pool, "gone") == [(None, "vectors", 1, 0)]


def test_a_killed_worker_loses_no_vector_and_nothing_stays_in_redis(pool):
    texts, doomed = documents(1000), add_encoder(pool, pool.embedder, served_name="vectors")
    doomed.allow(2)
    with ThreadPoolExecutor() as threads:
        create = sdk(pool, KEYS["kill"]).embeddings.create
        call = threads.submit(create, model="vectors", input=texts)
        wait_for(lambda: (info := pool.info(doomed)).tokens_computed and info.busy)
        doomed.kill()
        np.testing.assert_allclose(vectors(call.result()), pool.library.encode(texts), atol=1e-5)
    assert metric(pool.gateway, 'failovers_total{cause="lease",model="vectors"}') >= 1
    assert used(pool, "kill") == [(None, "vectors", 1, tokens_of(texts))]
    assert not pieces_in_redis(pool)
    client = pool.redis.client
    client.config_set("rdbcompression", "no")
    client.save()
    stored = (pool.redis.folder / "dump.rdb").read_bytes()
    vector = post(pool, input=texts[0], encoding_format="base64").json()["data"][0]["embedding"]
    assert b"vectors" in stored
    assert b"Confidential" not in stored
    assert vector[:12].encode() not in stored


def test_the_example_answers_from_a_folder(pool, tmp_path):
    for name, text in {"a.txt": "Cats purr.\n\nDogs bark.", "b.md": "Cows moo."}.items():
        (tmp_path / name).write_text(text)
    done = subprocess.run(
        [*as_its_reader("ask_documents.py"), tmp_path],
        input="Who purrs?\nWho moos?\n",
        env=environment(url=pool.gateway.url, api_key=KEYS["lab"]),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("[from a.txt, b.md]") == 2
    requests = {model: count for _, model, count, _ in used(pool, "lab")}
    assert requests["ranks"] == requests["tiny"] == 2


@pytest.fixture
def expectant(pool):
    """A gateway that takes calls for a model which has no worker."""
    gateway = pool.add_gateway(expected_models="later")
    yield gateway
    gateway.kill()


def test_a_late_worker_refuses_a_chat_and_a_piece_that_kills_workers_fails(pool, expectant):
    with ThreadPoolExecutor() as threads:
        send = partial(threads.submit, expectant.http.post, timeout=300)
        rerank = send("/v1/rerank", json=RERANK | {"model": "later"})
        (address,) = wait_for(pool.open_addresses)
        pool.redis.client.hset(record := keys.RECORD + address, "strikes", MAX_STRIKES - 1)
        chat = send("/v1/chat/completions", json=CHAT | {"model": "later"})
        wait_for(lambda: len(pool.open_addresses()) == 2)
        worker = add_encoder(pool, pool.reranker, False, served_name="later")
        worker.allow(1)  # its trial at start-up
        assert "'later' is a reranking model" in chat.result().json()["error"]["message"]
        wait_for(lambda: pool.redis.client.hget(record, "on_trial") == "1")
        worker.kill()
        assert "3 workers died on this request" in rerank.result().json()["error"]["message"]
