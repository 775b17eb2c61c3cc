"""Over three cells and two gateways, a caller sees one pool."""

import asyncio
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cells import usage, usage_in, wire_of
from tests.support.cluster import wait_for
from tests.support.commands import tokenwire
from tests.support.encoders import add_encoder, save_embedder
from tests.support.pictures_sent import data_url, picture
from tests.support.teams import complete, metric, start, using
from tests.support.vision import save_seeing_model
from tests.support.wire import ids_of
from tokenwire.bus import keys
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.access.caller import ApiKey, Caller
from tokenwire_gateway.streams.generations import Generations

SHOP = using("shop")
TINY = {"model": "tiny"}


def reused_share(gateways, label):
    """Of the prompt tokens of 18 chats of four turns, six at a time."""

    def converse(number):
        messages, dones = [], []
        for turn in range(4):
            messages.append({"role": "user", "content": f"{label} {number} {turn} " + "word " * 12})
            with wire_of(gateways[turn % len(gateways)]) as wire:
                dones.append(wire.generate(messages=messages, max_tokens=4, **TINY)[-1])
            messages.append({"role": "assistant", "content": "Yes."})
        return dones

    with ThreadPoolExecutor(6) as threads:
        dones = [done for chat in threads.map(converse, range(18)) for done in chat]
    used = usage_in(dones)
    return used["cached_tokens"] / used["prompt_tokens"], dones


def test_chats_reuse_their_prompts_as_in_one_cell(pool):
    in_one, _ = reused_share([pool.add_gateway(redis_url=pool.redis.url)], "a")
    in_three, dones = reused_share(pool.gateways, "b")
    print(f"reused in one cell: {in_one:.3f}, in three: {in_three:.3f}")
    assert in_one > 0.4 and in_three >= 0.9 * in_one
    assert len({pool.holders(done["id"])[0] for done in dones}) > 1


def test_a_full_cell_spills_to_the_idle_ones(pool):
    script = pool.script("abc", endless=True)
    ids = [
        start(pool.gateway, "shop", script.prompt, max_tokens=None, **TINY).json()["id"]
        for _ in range(24)
    ]
    # Each has 8 slots. A reading of its load may miss a call that is under way.
    assert max(Counter(pool.holders(id)[0] for id in ids).values()) <= 9

    # The operator's list goes through all cells, and so does the stop.
    def settled():
        models = pool.gateway.http.get("/v1/status", headers=SHOP).json()["models"]
        return models[0]["queued"] + models[0]["running"] == 24

    wait_for(settled)
    listed, query = [], {"limit": 5}
    while query.get("after", True):
        page = pool.gateway.http.get(
            "/v1/admin/generations", params=query, headers=using("ops")
        ).json()
        assert len(page["data"]) <= 5
        listed += [each["id"] for each in page["data"]]
        query["after"] = page["next"]
    assert sorted(listed) == sorted(ids)
    stop = pool.gateways[1].http.post("/v1/admin/generations/stop", json=TINY, headers=using("ops"))
    assert stop.json() == {"stopped": 24}


def test_one_idempotency_key_through_two_gateways_at_once_is_generated_once(pool):
    barrier = threading.Barrier(2)

    def calls(gateway):
        for number in range(200):
            body = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True, "temperature": 2, **TINY}
            headers = using("books") | {"Idempotency-Key": str(number)}
            barrier.wait(60)
            answer = gateway.http.post("/v1/completions", json=body, headers=headers)
            yield answer.raise_for_status().json()

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda gateway: list(calls(gateway)), pool.gateways)
    assert [each["choices"] for each in first] == [each["choices"] for each in second]
    assert all(len(pool.holders(each["id"], "books")) == 1 for each in first)
    assert usage(pool.gateway, "books")["requests"] == 200


def test_a_gateway_follows_the_choice_of_one_that_it_races(pool):
    for number, cell in enumerate(pool.cells):
        id = f"raced-{number}"
        for each in pool.cells:
            each.redis.client.set(f"{keys.CHOSEN}{keys.address('shop', id)} tiny", cell.name, ex=10)
        assert start(pool.gateway, "shop", id=id, **TINY).is_success
        assert pool.holders(id) == [cell]
        assert start(pool.gateways[1], "shop", "Other", id=id, **TINY).status_code == 409


def attempts(pool, key, prompt, count, **fields):
    """One call after another, each in the next cell and through the next gateway."""
    subject = {"subject": "ann"} if key.startswith("user") else {}
    for number in range(count):
        with pool.only(pool.cells[number % 3]):
            answer = start(pool.gateways[number % 2], key, prompt, **subject | TINY | fields)
        yield answer


@pytest.mark.parametrize("key", ["open", "user_open"])
def test_max_open_holds_across_cells(pool, key):
    prompt = pool.script("abc", endless=True).prompt
    *accepted, refused = attempts(pool, key, prompt, 4, max_tokens=None)
    assert all(answer.is_success for answer in accepted)
    assert "has 3 generations open, and the limit is 3" in refused.json()["error"]["message"]


def test_max_open_holds_for_a_burst_and_for_a_paused_reply(pool):
    prompt = pool.script("abc", endless=True).prompt
    with wire_of(pool.gateway, "open") as wire:
        wire.send("generate", id="paused", prompt=prompt, **TINY)
        wire.until("token")
    wait_for(lambda: pool.gateway.generation("paused", headers=using("open"))["state"] == "paused")
    with ThreadPoolExecutor(20) as threads:
        burst = threads.map(
            lambda n: start(pool.gateway, "open", f"{n}{prompt}", max_tokens=None, **TINY),
            range(20),
        )
        assert sum(answer.is_success for answer in burst) == 3
    with wire_of(pool.gateways[1], "open") as wire:
        wire.send("attach", id="paused")
        assert wire.receive()["code"] == "rate_limited"


@pytest.mark.parametrize("key", ["budget", "user_budget"])
def test_a_budget_holds_across_cells(pool, key):
    statuses = []
    for answer in attempts(pool, key, "x" * 20, 4, ignore_eos=True):  # 23 tokens each
        statuses.append(answer.is_success)
        wait_for(lambda: usage(pool.gateway, key)["requests"] == sum(statuses))
    assert statuses == [True, True, True, False]
    assert "has used its 60 tokens a day" in answer.json()["error"]["message"]


def test_stored_mb_holds_across_cells(pool):
    prompt = pool.script("abc", endless=True).prompt
    metadata = {str(number): "x" * 500 for number in range(7)}
    answers = (
        start(pool.gateways[n % 2], "stored", f"{n}{prompt}", metadata=metadata, **TINY)
        for n in range(40)
    )
    refused = next(answer for answer in answers if not answer.is_success)
    assert "its stored_mb is 0.1" in refused.json()["error"]["message"]
    held = [int(cell.redis.client.hget(keys.BYTES, keys.tag("stored")) or 0) for cell in pool.cells]
    assert sum(held) < 120_000 and sorted(held)[1] > 0


@pytest.mark.parametrize("key", ["rate", "user_rate"])
def test_a_rate_holds_across_cells_and_charges_no_retry(pool, key):
    fields = TINY | ({"subject": "ann"} if key == "user_rate" else {})
    for number in range(12):
        id = f"call-{number % 6}"
        answer = start(pool.gateways[number % 2], key, id, id=id, **fields)
        assert answer.status_code == 429 if number % 6 >= 3 else answer.is_success
    assert "over its limit of 3 requests a minute" in answer.json()["error"]["message"]
    assert (
        metric(
            pool.gateway,
            f'refused_total{{limit="{"key_rate" if key == "rate" else key}",model="tiny"}}',
        )
        == 6
    )


def test_lists_usage_and_webhooks_cover_every_cell(pool):
    with wire_of(pool.gateway, "hooked") as wire:
        dones = [
            wire.generate(prompt=f"Hi {n}", max_tokens=1 + n % 5, subject=subject, **TINY)[-1]
            for n, subject in enumerate([None] * 20 + ["ann", "bob", "é"] * 4)
        ]
    other, ids = pool.gateways[1], [done["id"] for done in dones]
    assert len({pool.holders(id, "hooked")[0] for id in ids[:20]}) > 1
    assert usage(other, "hooked") == usage(other, "hooked", limit=1) == usage_in(dones)
    series = 'key_tokens_total{key="hooked",kind="completion",model="tiny"}'
    assert metric(other, series) == usage_in(dones)["completion_tokens"]

    listed, query = [], {"limit": 3}
    while query.get("after", True):
        page = other.http.get("/v1/generations", params=query, headers=using("hooked")).json()
        listed += [each["id"] for each in page["data"]]
        query["after"] = page["next"]
    assert listed == ids[19::-1]

    wait_for(lambda: len(pool.receiver.posts) >= len(ids))
    assert sorted(json.loads(post.body)["data"]["id"] for post in pool.receiver.posts) == sorted(
        ids
    )


def test_any_gateway_attaches_to_stops_and_deletes_a_reply(pool):
    script, (first, second) = pool.script("abc", endless=True), pool.gateways
    with wire_of(first) as wire, wire_of(second) as other:
        wire.send("generate", id="shared", prompt=script.prompt, **TINY)
        frames = wire.until("token", 2)
        other.send("attach", id="shared")
        other.send("stop", id="shared")
        assert other.until("done")[1:] == frames + wire.until("done")
    assert second.http.delete("/v1/generations/shared", headers=SHOP).is_success
    assert first.http.get("/v1/generations/shared", headers=SHOP).status_code == 404
    assert first.http.post("/v1/generations/early/stop", headers=SHOP).status_code == 404
    with wire_of(second) as wire:
        frames = wire.generate(id="early", prompt=script.prompt, **TINY)
    assert frames[-1]["finish_reason"] == "user_stopped"


def test_choices_and_counts_leave_nothing_that_was_not_to_be_stored(pool):
    def records():
        return {key for cell in pool.cells for key in cell.redis.client.keys(keys.RECORD + "*")}

    before = records()
    body = {"messages": [{"role": "user", "content": "Hi"}], **TINY}
    count = pool.gateway.http.post("/v1/messages/count_tokens", json=body, headers=SHOP).json()
    unstored = {"input": "Hi", "max_output_tokens": 16, "store": False, **TINY}
    assert pool.gateway.http.post("/v1/responses", json=unstored, headers=SHOP).is_success
    wait_for(lambda: records() <= before)
    body |= {"n": 3, "max_tokens": 2}
    answer = pool.gateway.http.post("/v1/chat/completions", json=body, headers=SHOP).json()
    assert len(answer["choices"]) == 3
    assert count["input_tokens"] == answer["usage"]["prompt_tokens"]
    assert len(records() - before) == 3


def test_a_gateway_that_does_not_remember_a_reply_still_discards_it(pool):
    async def discard(id):
        generations = Generations(settings := GatewaySettings(redis_url=pool.redis_urls))
        await generations.discard(Caller(ApiKey(settings, "shop")), id)
        for cell in generations.cells.all:
            await cell.close()

    id = start(pool.gateway, "shop", **TINY).json()["id"]
    assert pool.holders(id)
    asyncio.run(discard(id))
    wait_for(lambda: not pool.holders(id))


def test_a_reply_is_continued_in_another_cell(pool):
    request = {"prompt": "Once", "temperature": 1, "seed": 5, "ignore_eos": True, **TINY}
    with wire_of(pool.gateway) as wire:
        with pool.only(pool.cells[0]):
            whole = wire.generate(**request, max_tokens=12)
            begun = wire.generate(**request, max_tokens=5)
        with pool.only(pool.cells[1]):
            continued = wire.generate(
                **request, max_tokens=7, continue_from={"id": begun[-1]["id"]}
            )
    assert pool.holders(continued[-1]["id"]) == [pool.cells[1]]
    assert ids_of(continued) == ids_of(whole)


def test_a_stored_conversation_brings_its_image_to_another_cell(pool):
    model = save_seeing_model(pool.folder / "seeing", "qwen3_vl")
    for cell in pool.cells[1:]:
        cell.add_worker(model=model, served_name="seeing")

    def respond(cell, **fields):
        body = {"model": "seeing", "max_output_tokens": 16, "temperature": 0, **fields}
        with pool.only(cell):
            answer = pool.gateway.http.post("/v1/responses", json=body, headers=SHOP)
        assert pool.holders(answer.raise_for_status().json()["id"]) == [cell]
        return answer.json()

    image = {"type": "input_image", "image_url": data_url(picture())}
    first = respond(pool.cells[1], input=[{"role": "user", "content": [image]}])
    here, there = (
        respond(cell, input="And?", previous_response_id=first["id"]) for cell in pool.cells[1:]
    )
    assert here["output"][0]["content"] == there["output"][0]["content"]
    assert here["usage"]["input_tokens"] == there["usage"]["input_tokens"]


def test_a_model_of_one_cell_is_found_and_a_large_call_is_shared_out(pool):
    model, texts = save_embedder(pool.folder / "embedder"), [f"Text {n} " * 6 for n in range(600)]

    def embed():
        body = {"model": "vectors", "input": texts}
        answer = pool.gateways[1].http.post("/v1/embeddings", json=body, headers=using("lists"))
        return answer.raise_for_status().json()

    add_encoder(pool.cells[2], model, served_name="vectors")
    alone = embed()
    add_encoder(pool.cells[0], model, served_name="vectors")
    served = pool.gateways[1].http.get("/v1/models", headers=SHOP).json()["data"]
    assert {"tiny", "vectors"} <= {each["id"] for each in served}
    shared = embed()
    for one, other in zip(alone["data"], shared["data"], strict=True):
        assert one["embedding"] == pytest.approx(other["embedding"], abs=1e-5)
    used = usage(pool.gateway, "lists")
    assert (used["requests"], used["prompt_tokens"]) == (2, 2 * alone["usage"]["prompt_tokens"])
    assert pool.cells[0].redis.client.hget(keys.METRICS, "tokens prompt vectors")
    assert complete(pool.gateway, "shop", model="nothing").status_code == 404


def test_a_long_prompt_goes_to_a_cell_whose_context_holds_it(pool):
    sizes = zip(pool.cells, (64, 256), strict=False)
    workers = [cell.add_worker(served_name="unlike", max_context=size) for cell, size in sizes]
    pool.wait_for_states(dict.fromkeys(pool.cells, "up"))  # which reads their workers
    for number in range(10):
        assert complete(pool.gateway, "shop", [40 + number] * 100, model="unlike").is_success
    for worker in workers:
        worker.kill()


def test_a_count_neither_follows_nor_changes_the_hints_of_its_conversation(pool):
    def hints():
        clients = [cell.redis.client for cell in pool.cells]
        return {key: each.get(key) for each in clients for key in each.keys(keys.PREFIX + "*")}

    http, body = pool.gateway.http, {"input": "To be counted", **TINY}
    turn = http.post("/v1/responses", json=body | {"max_output_tokens": 16}, headers=SHOP).json()
    before = hints()
    body["previous_response_id"] = turn["id"]
    assert http.post("/v1/responses/input_tokens", json=body, headers=SHOP).is_success
    assert before and hints().items() <= before.items()  # some may expire


def test_status_shows_each_cell(pool):
    lines = tokenwire("status", url=pool.gateway.url, api_key="ops").out.splitlines()
    assert [line.split()[:2] for line in lines[-3:]] == [[cell.name, "up"] for cell in pool.cells]


@pytest.mark.parametrize("command", ["worker", "flower", "up"])
def test_only_a_gateway_takes_several_urls(command):
    first, second = "redis://:hunter2@127.0.0.1:1/0", "redis://127.0.0.1:2/0"
    for ran in (
        tokenwire(command, "--redis-url", first, "--redis-url", second),
        tokenwire(command, redis_url=f"{first} {second}"),
    ):
        assert ran.code == 2 and "only `tokenwire gateway` takes several" in ran.err
        assert "hunter2" not in ran.err


def test_a_gateway_refuses_a_cell_that_is_listed_twice_or_refuses_it(pool):
    url = pool.redis.url
    assert "is listed twice" in tokenwire("gateway", redis_url=f"{url} {url}").err
    for other, cause in [
        (url.replace("127.0.0.1", "localhost"), "are the same Redis"),
        (pool.cells[1].redis.url.replace("://:", "://:wrong"), "can't use Redis"),
    ]:
        with pytest.raises(AssertionError, match=cause):
            pool.add_gateway(redis_url=f"{url} {other}")
