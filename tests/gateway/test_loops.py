"""No message, stored value or probe ends a gateway's background loops, or holds them up."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.teams import SECRET, Receiver, start, using
from tests.support.wire import seqs_of, text_of
from tokenwire.bus import keys

KEY = using("shop-key")
NOISE = [
    b"",
    b"hello",
    b"\xff\xfe",
    b"0-1 not an event",
    b"1-1",
    b'3-1 token {"type":"token","text":"forged"}',
    b'999-1 token {"type":"token"}',
    b"9" * 5000 + b"-1 token {}",
    b'2-0 draft {"type":"draft" and no more',
    b'2-0 draft {"type":"draft"}',
]


@pytest.fixture(scope="module")
def pool(tmp_path_factory, model_folder):
    """A pool whose Redis the tests spoil."""
    with Cluster(tmp_path_factory.mktemp("loops"), model_folder()) as pool, Receiver() as receiver:
        file, pool.receiver = pool.folder / "keys.toml", receiver
        hook = f'webhook = {{ url = "{receiver.url}", secret = "{SECRET}" }}'
        file.write_text(f'[shop]\nkeys = ["shop-key"]\n{hook}')
        pool.gateway, pool.worker = pool.add_gateway(keys_file=file), pool.add_worker()
        yield pool


@contextmanager
def polling(gateway):
    """Ten clients ask for the probes as fast as they can. Gives the statuses that they got."""
    statuses, stopped = [], threading.Event()

    def poll(path):
        connection = HTTPConnection("127.0.0.1", gateway.port, timeout=60)
        while not stopped.is_set():
            connection.request("GET", path)
            with connection.getresponse() as answer:
                answer.read()
                statuses.append(answer.status)
        connection.close()

    with ThreadPoolExecutor(10) as threads:
        polls = [threads.submit(poll, path) for path in ["/ready", "/metrics"] * 5]
        try:
            yield statuses
        finally:
            stopped.set()
    for each in polls:
        each.result()


def test_a_gateway_lives_through_200_reconnects_while_it_is_probed(pool):
    client, script = pool.redis.client, pool.script("abc", gated=True)
    subscriptions = client.pubsub_numsub

    def reconnect():
        # As the probes of an older gateway do, on the channel that a new connection tries.
        while not subscriptions(channel)[0][1]:
            assert pool.gateway.exit_code is None, pool.gateway.output
            client.publish(keys.channels(0) + "check", "")
            time.sleep(0.001)
        (relay,) = [c for c in client.client_list("pubsub") if c["sub"] == "1"]
        client.client_kill_filter(_id=relay["id"])

    channel = keys.channels(0) + keys.address("shop", "probed")
    with pool.gateway.wire(additional_headers=KEY) as wire, polling(pool.gateway) as statuses:
        wire.send("generate", id="probed", prompt=script.prompt)
        script.allow(1)
        frames = wire.until("token")
        for _ in range(200):
            reconnect()
        script.allow()
        assert text_of(frames + wire.until("done")) == "abc"
    assert set(statuses) == {200}
    assert "Traceback" not in pool.gateway.output


def test_a_crowd_of_probes_shares_a_few_readings(pool):
    def scrapes():  # of a gateway's calls, only a probe is an EVAL
        return pool.redis.client.info("commandstats").get("cmdstat_eval", {"calls": 0})["calls"]

    before = scrapes()
    crowd = [socket.create_connection(("127.0.0.1", pool.gateway.port)) for _ in range(200)]
    began = time.monotonic()
    for client, path in zip(crowd, [b"/ready", b"/metrics"] * 100, strict=True):
        client.sendall(b"GET %b HTTP/1.1\r\nhost: localhost\r\n\r\n" % path)
    for client in crowd:
        with client:
            assert client.recv(12) == b"HTTP/1.1 200"
    assert 0 < scrapes() - before <= 1 + 20 * (time.monotonic() - began)


def test_no_message_on_its_channel_corrupts_a_stream(pool):
    client, script = pool.redis.client, pool.script("abc", gated=True)
    address = keys.address("shop", "noisy")
    with pool.gateway.wire(additional_headers=KEY) as wire:
        wire.send("generate", id="noisy", prompt=script.prompt)
        script.allow(1)
        frames = wire.until("token")
        stamp = client.xrevrange(keys.LOG + address, count=1)[0][0].partition("-")[2]
        for message in [
            f'3-{stamp} done {{"type":"done"',
            f"3-{stamp} token {{}}",
            "2-0 draft []",
            *reversed(NOISE),
        ]:
            assert client.publish(keys.channels(0) + address, message) == 1
        script.allow()
        frames += wire.until("done")
    assert (text_of(frames), seqs_of(frames)) == ("abc", list(range(len(frames))))
    assert pool.gateway.output.count("its messages are dropped") == 1


def test_one_spoilt_record_costs_no_other_its_watch(pool):
    client, script = pool.redis.client, pool.script("abc", gated=True)
    record = keys.RECORD + keys.address("shop", "spoilt")
    with pool.gateway.wire(additional_headers=KEY) as wire:
        wire.send("generate", id="sound", prompt=script.prompt)
        wait_for(lambda: script.entered)
        wire.send("generate", id="spoilt", prompt="Hi")
        wire.until("accepted", 2)
        with client.pipeline() as together:
            together.rename(record, "kept").set(record, "no hash").execute()
        renewed = pool.now() + 2000
        wait_for(lambda: int(pool.record("sound", "shop")["watched"]) > renewed, 10)
        client.rename("kept", record)
    pool.clear()


def test_heartbeats_that_differ_or_are_unreadable(pool):
    client, own = pool.redis.client, pool.info(pool.worker).model_dump()
    beats = {
        "garbled": "{",
        "newer": json.dumps(own | {"context": {"tokens": 64}, "version": 99}),
        "small": json.dumps(own | {"id": "small", "context": 512, "novelty": 1}),
        "leaving": json.dumps(own | {"id": "leaving", "context": 64, "draining": True}),
        "large": json.dumps(own | {"id": "large", "context": 8192}),
    }
    for order, (id, beat) in enumerate(beats.items()):
        client.set(keys.WORKER + id, beat)
        client.zadd(keys.WORKERS, {id: pool.now() + 60_000 + order})
    client.hset(keys.METRICS, "novelty", 1)
    for headers in (KEY, {"x-api-key": "shop-key", "anthropic-version": "2023-06-01"}):
        (model,) = pool.gateway.http.get("/v1/models", headers=headers).json()["data"]
        assert model["max_model_len"] == 512
    assert pool.gateway.http.get("/ready").status_code == 200
    assert pool.gateway.http.get("/metrics").status_code == 200
    client.zrem(keys.WORKERS, *beats)
    assert pool.gateway.output.count("carrying on after a fault in a worker's heartbeat") == 1


def test_an_unreadable_webhook_holds_up_no_other(pool):
    client, tag = pool.redis.client, keys.tenant_of(keys.address("shop", ""))
    client.hset(keys.WEBHOOK + "odd", "about", '{"kind": "novelty"}')
    client.zadd(keys.WEBHOOKS + tag, {"odd": 1})
    wait_for(lambda: "carrying on after a fault in a webhook" in pool.gateway.output)
    assert start(pool.gateway, "shop-key", id="behind").is_success
    wait_for(lambda: any(b'"behind"' in post.body for post in pool.receiver.posts))
