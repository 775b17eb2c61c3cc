"""Real workers are given work fairly, near its prefix, and with one task for each attempt."""

import json
import re
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, Worker, wait_for
from tests.support.http import ask
from tests.support.proxy import Proxy
from tests.support.teams import metric, mint, start, using
from tests.support.wire import ids_of, seqs_of, text_of
from tokenwire.bus import keys

KEYS = '[a]\nkeys = ["a"]\n[b]\nkeys = ["b"]\n[heavy]\nkeys = ["heavy"]\nweight = 3\n'
SAMPLED = {"prompt": "Hi", "ignore_eos": True, "temperature": 1}


@pytest.fixture(scope="module")
def pool(tmp_path_factory, model_folder):
    """One worker with 8 slots, and three keys."""
    folder = tmp_path_factory.mktemp("shared")
    (folder / "keys.toml").write_text(KEYS)
    with Cluster(folder, model_folder()) as pool:
        pool.gateway = pool.add_gateway(keys_file=folder / "keys.toml")
        pool.worker = pool.add_worker(step_seconds=0.004)
        yield pool


@pytest.mark.parametrize("between", ["keys", "users"])
def test_a_flood_gives_way_to_a_chat_and_loses_nothing(pool, between):
    gateway = pool.gateway
    flooder, chatter = "ab" if between == "keys" else (mint(gateway, "a", user) for user in "xy")
    owner, ids = "a" if between == "keys" else "a:x", [f"{between}-{n}" for n in range(100)]
    gave_way = 'gave_way_total{model="tiny"}'
    before = metric(gateway, gave_way)
    gate = pool.script("a" * 150, gated=True)  # holds the engine, so that no reply can end
    start(gateway, flooder, gate.prompt, max_tokens=150).raise_for_status()
    wait_for(lambda: gate.entered)
    for seed, id in enumerate(ids):
        start(gateway, flooder, id=id, **SAMPLED, seed=seed, max_tokens=200).raise_for_status()
    wait_for(lambda: all("prompt_ids" in pool.record(id, owner) for id in ids[:7]))
    gate.allow(10)
    wait_for(lambda: gate.computed == 10)
    with gateway.wire(additional_headers=using(chatter)) as wire:
        wire.send("generate", prompt="Hi", max_tokens=1)
        wait_for(lambda: metric(gateway, gave_way) > before)
        gate.allow(140)
        wire.until("done")
    (id,) = [id for id in ids if "gave_way" in pool.record(id, owner)]
    kept = int(pool.record(id, owner)["gave_way_after"])
    assert kept > 0
    for address in pool.open_addresses():
        if keys.id_of(address) != id:
            pool.bus.stop(address)
    gate.allow()
    with gateway.wire(additional_headers=using(flooder)) as wire:
        wire.send("attach", id=id)
        frames = wire.until("done")
        unbroken = wire.generate(**SAMPLED, seed=ids.index(id), max_tokens=200)
    assert (ids_of(frames), text_of(frames)) == (ids_of(unbroken), text_of(unbroken))
    assert seqs_of(frames) == seqs_of(unbroken)
    told = re.search(rf"{id} outcome=gave way .* completion_tokens=(\d+)", pool.worker.output)
    assert int(told[1]) == kept


@pytest.mark.parametrize(("key", "weight"), [("a", 1), ("heavy", 3)])
def test_two_floods_get_tokens_by_their_weights(pool, key, weight):
    lengths, ids = {key: 30, "b": 75}, [f"{key}-{index}" for index in range(170)]

    def served():
        with pool.redis.client.pipeline() as calls:
            for owner in lengths:
                for id in ids:
                    calls.xlen(keys.LOG + keys.address(owner, id))
            tokens = [max(0, min(75, length - 3)) for length in calls.execute()]
        return sum(tokens[: len(ids)]), sum(tokens[len(ids) :])

    gate = pool.script("a", gated=True)  # holds the engine until both floods are in
    start(pool.gateway, "b", gate.prompt).raise_for_status()
    wait_for(lambda: gate.entered)
    for id in ids:
        for owner, length in lengths.items():
            start(pool.gateway, owner, id=id, **SAMPLED, max_tokens=length).raise_for_status()
    gate.allow()
    first, second = wait_for(lambda: sum(both := served()) > 5000 and both, 120, 0.1)
    pool.clear()
    assert first / second == pytest.approx(weight, rel=0.1)


def test_chats_find_their_prefixes_on_four_workers_as_on_one(cluster):
    gateway = cluster.add_gateway()

    def chat(name):
        messages, turns = [{"role": "system", "content": "Be brief. " * 6}], []
        for turn in range(6):
            messages += ask(f"{name}, turn {turn}. " * 8)
            with gateway.wire() as wire:
                frames = wire.generate(messages=messages, max_tokens=8, ignore_eos=True)
            messages.append({"role": "assistant", "content": text_of(frames)})
            turns.append((frames[-1]["usage"], cluster.record(frames[0]["id"])["worker"]))
        return turns

    def run(label):
        with ThreadPoolExecutor(12) as threads:
            chats = threads.map(chat, [f"{index} {label}" for index in range(12)])
            usages, workers = zip(*(turn for turns in chats for turn in turns), strict=True)
        cached, prompt = (sum(u[f"{kind}_tokens"] for u in usages) for kind in ("cached", "prompt"))
        return cached, prompt, Counter(workers)

    cluster.add_worker(max_batch=16)
    cached_on_one, prompt_on_one, _ = run("one")
    others = [cluster.add_worker(max_batch=16) for _ in range(3)]
    cached, prompt, streams = run("four")
    assert cached / prompt >= 0.9 * cached_on_one / prompt_on_one > 0.5
    assert max(streams.values()) <= 1.5 * 72 / 4
    cluster.wait_until_idle()
    for worker in others:
        labels = f'{{model="tiny",worker="{worker.name}"}}'
        hits, all = (metric(gateway, f"worker_{k}_tokens_total{labels}") for k in ("cached", "prompt"))  # fmt: skip
        assert 0 < hits < all


def test_a_burst_far_from_redis_sends_one_task_for_each_request(cluster):
    proxy = Proxy(cluster.redis.port, delay=0.025)
    cluster.processes.append(proxy)
    far = cluster.redis.url.replace(f":{cluster.redis.port}/", f":{proxy.port}/")
    cluster.add_worker(redis_url=far, max_batch=32)
    with cluster.add_gateway().wire() as wire:
        for index in range(100):
            wire.send("generate", id=str(index), prompt="Hi", max_tokens=1)
        ends = [frame for frame in wire.until("done", 100) if frame["type"] == "done"]
    assert {frame["usage"]["completion_tokens"] for frame in ends} == {1}
    sent = cluster.redis.client.info("commandstats")["cmdstat_lpush"]["calls"]
    assert 100 <= sent <= 120


def test_a_reply_keeps_its_first_workers_limit_and_sampling_defaults(cluster, tmp_path):
    unlike = shutil.copytree(cluster.model, tmp_path / "unlike")
    defaults = json.loads((unlike / "generation_config.json").read_text())
    defaults |= {"do_sample": True, "temperature": 0.1, "top_k": 2, "repetition_penalty": 1.5}
    (unlike / "generation_config.json").write_text(json.dumps(defaults))
    first, gateway = cluster.add_worker(max_context=200), cluster.add_gateway()
    gate = cluster.script("a" * 50, gated=True)  # holds the engine, and so paces the other reply
    request = {"prompt": "Hi", "seed": 5, "ignore_eos": True}
    with gateway.wire() as wire:
        unbroken = wire.generate(**request)
        held = {"prompt": gate.prompt, "max_tokens": 50, "background": True}
        gateway.http.post("/v1/generations", json=held).raise_for_status()
        wait_for(lambda: gate.entered)
        wire.send("generate", id="moved", **request)
        frames = wire.until("started")
        gate.allow(20)
        frames += wire.until("token", 3)
        first.kill()
        gate.allow()
        second = cluster.add_worker(model=str(unlike))
        frames += wire.until("done")
        own = wire.generate(**request, max_tokens=len(ids_of(unbroken)))
    assert gateway.generation("moved")["worker"] == second.name
    assert ids_of(frames) == ids_of(unbroken) != ids_of(own)


def test_an_expected_model_queues_with_no_worker_and_shows_it(cluster):
    gateway = cluster.add_gateway(expected_models="tiny")
    depth = 'queue_depth{model="tiny"}'
    assert (metric(gateway, depth), metric(gateway, 'workers{model="tiny"}')) == (0, 0)
    assert gateway.http.get("/v1/models/tiny").json()["kind"] is None
    with gateway.wire() as wire:
        wire.send("generate", model="other", prompt="Hi")
        assert wire.receive()["code"] == "model_not_found"
        wire.send("generate", prompt="Hi", max_tokens=1)
        wire.until("queued")
        assert metric(gateway, depth) == 1
        worker = cluster.add_worker()
        assert wire.until("done")[-1]["usage"]["completion_tokens"] == 1
    assert gateway.http.get("/v1/models/tiny").json()["kind"] == "generate"
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert not cluster.redis.client.keys(keys.CELERY + "*worker:*")


def test_a_worker_that_has_loaded_its_model_waits_for_redis(cluster):
    cluster.redis.kill()
    settings = {"model": cluster.model, "device": "cpu", "threads": 1}
    worker = Worker(cluster.folder, redis_url=cluster.redis.url, **settings)
    cluster.processes.append(worker)
    worker.wait_until(lambda: "Redis is unavailable" in worker.output)
    cluster.redis.start()
    worker.wait_until(lambda: cluster.info(worker))


def test_the_health_file_stays_fresh_while_redis_is_down(cluster):
    health = cluster.folder / "health"
    worker = cluster.add_worker(health_file=health)
    cluster.redis.kill()
    for _ in range(3):
        health.unlink(missing_ok=True)
        wait_for(health.exists)
    assert worker.output.count("Redis is unavailable") == 1
