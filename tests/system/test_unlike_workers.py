"""Two workers of one model with different contexts, and messages that no gateway would send."""

import base64
import json

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.http import ask
from tests.support.wire import ids_of
from tokenwire.bus import keys
from tokenwire.bus.tasks.queues import celery_app

CONTROL = keys.CELERY + "/0.celery.pidbox"


@pytest.fixture(scope="module")
def pool(tmp_path_factory, model_folder):
    with Cluster(tmp_path_factory.mktemp("unlike"), model_folder()) as pool:
        pool.gateway = pool.add_gateway()
        pool.small, pool.large = (pool.add_worker(max_context=size) for size in (64, 256))
        yield pool


def replies(pool, **fields):
    """Enough at once that each worker is given some. The last frame and the worker of each."""
    with pool.gateway.wire() as wire:
        for _ in range(6):
            wire.send("generate", ignore_eos=True, **fields)
        ends = [frame for frame in wire.until("done", 6) if frame["type"] == "done"]
    return [(end, pool.gateway.generation(end["id"])["worker"]) for end in ends]


@pytest.mark.parametrize(("length", "count"), [(100, 2), (60, 20)])
def test_a_reply_goes_to_the_worker_that_has_room_for_it(pool, length, count):
    handed_on = pool.small.output.count("outcome=queued")
    for end, worker in replies(pool, prompt=[40] * length, max_tokens=count):
        assert (end["usage"]["completion_tokens"], worker) == (count, pool.large.name)
    wait_for(lambda: pool.small.output.count("outcome=queued") > handed_on)


def test_only_the_largest_context_truncates_or_refuses(pool):
    chat = ask("A question of some length") * 30
    for end, worker in replies(pool, messages=chat, truncation="auto", max_tokens=2):
        assert 64 < end["usage"]["prompt_tokens"] < 256 and worker == pool.large.name
    for end, _ in replies(pool, messages=chat):
        assert "maximum context length is 256 tokens" in end["error"]["message"]


def task(body, **headers):
    properties = {"delivery_tag": "tag", "delivery_info": {}, "body_encoding": "base64"}
    return {
        "body": base64.b64encode(json.dumps(body).encode()).decode(),
        "content-type": "application/json",
        "content-encoding": "utf-8",
        "headers": {"task": "tokenwire.generate", "id": "id"} | headers,
        "properties": properties,
    }


def test_no_message_ends_a_worker_or_leaves_it_deaf(pool):
    redis, worker, app = pool.redis.client, pool.large, celery_app(pool.redis.url)
    queue = keys.TASKS + pool.info(worker).id
    odd = [5, [], {}, {"properties": {}}, task(7), task([[], {}, {}], id=[], eta=3)]
    odd += [task([[address], {}, {}]) for address in ({}, 7, "\ud800", "")]
    for message in ["", "not JSON", b"\xff", *map(json.dumps, odd)]:
        wait_for(lambda: redis.publish(CONTROL, "") == 2)  # some make Celery connect again
        redis.publish(CONTROL, message)
        redis.lpush(queue, message)
        wait_for(lambda: not redis.exists(queue))
    named = {"destination": [f"tokenwire@{worker.name}"], "reply": True, "timeout": 2}
    name = queue.removeprefix(keys.CELERY)
    wait_for(lambda: app.control.cancel_consumer(name, **named))
    wait_for(lambda: "needs its queue" in worker.output)
    app.control.rate_limit("tokenwire.generate", "1/h", **named)
    with pool.gateway.wire() as wire:
        for _ in range(3):
            assert len(ids_of(wire.generate(prompt=[40] * 100, max_tokens=2, ignore_eos=True))) == 2
    assert (pool.small.exit_code, worker.exit_code) == (None, None)
    assert "dropped a message" in worker.output
