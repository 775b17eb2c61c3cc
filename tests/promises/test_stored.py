"""What a release left in Redis, or handed to a user, opens whole and carries on."""

import json
import zlib
from pathlib import Path

import pytest

from tests.promises.model import save_stable_model
from tests.promises.snapshot import restore
from tests.support.cluster import Cluster, wait_for
from tests.support.wire import ids_of, seqs_of, text_of

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def pool(request, tmp_path_factory):
    """Today's gateway and worker, started on a release's Redis. `seen` is what its user saw."""
    folder, stored = tmp_path_factory.mktemp("upgraded"), request.param / "stored"
    with Cluster(folder, save_stable_model(folder / "model")) as pool:
        pool.seen = json.loads((stored / "seen.json").read_text())
        pool.snapshot = json.loads((stored / "redis.json").read_text())
        restore(pool.redis.client, pool.snapshot)
        pool.gateway = pool.add_gateway(api_keys=f"app:{pool.seen['api_key']}")
        pool.gateway.http.headers.update(bearer(pool.seen["token"]))
        # Read before a worker can move them on.
        pool.found = {id: pool.gateway.generation(id) for id in pool.seen["generations"]}
        pool.worker = pool.add_worker()
        yield pool
        assert "Traceback" not in pool.gateway.output + pool.worker.output


@pytest.fixture
def wire(pool):
    with pool.gateway.wire(additional_headers=bearer(pool.seen["token"])) as wire:
        yield wire


def bearer(credential):
    return {"authorization": f"Bearer {credential}"}


def cut_to(old, new):
    """`new` without the fields that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: cut_to(old[name], new[name]) for name in old if name in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(cut_to, old, new))
    return new


def assert_whole(old, new):
    assert cut_to(old, new) == old


@pytest.mark.parametrize(
    ("id", "state"), [("finished", "done"), ("paused", "paused"), ("queued", "queued")]
)
def test_a_generation_reads_as_it_did(pool, id, state):
    assert pool.found[id].get("state") == state, pool.found[id]
    assert_whole(pool.seen["generations"][id], pool.found[id])


def test_a_finished_generation_replays_frame_for_frame(pool, wire):
    wire.send("attach", id="finished")
    attached, *frames = wire.until("done")
    assert (attached["state"], attached["last_seq"]) == ("done", frames[-1]["seq"])
    assert_whole(pool.seen["frames"]["finished"], frames)


def test_a_repeated_request_is_still_known_for_the_same_one(pool, wire):
    frames = wire.generate(id="finished", **pool.seen["requests"]["finished"])
    assert_whole(pool.seen["frames"]["finished"], frames)


@pytest.mark.parametrize("id", ["paused", "queued"])
def test_an_unfinished_generation_ends_as_an_unbroken_run_did(pool, wire, id):
    received, unbroken = pool.seen["frames"][id], pool.seen["unbroken"][id]
    assert pool.seen["generations"][id]["usage"]["completion_tokens"] < len(ids_of(unbroken))
    crc = zlib.crc32(text_of(received).encode())
    wire.send("attach", id=id, after=received[-1]["seq"], crc=crc)
    frames = received + wire.until("done")
    assert ids_of(frames) == ids_of(unbroken)
    assert text_of(frames) == text_of(unbroken)
    assert seqs_of(frames) == seqs_of(unbroken)
    assert frames[-1]["finish_reason"] == unbroken[-1]["finish_reason"]
    for count in ("prompt_tokens", "completion_tokens"):
        assert frames[-1]["usage"][count] == unbroken[-1]["usage"][count]


def test_a_queued_task_is_taken_and_understood(pool):
    """The sweep would make up for a task that was dropped, so the reply alone doesn't show it."""
    keys = pool.snapshot["keys"]
    ((queue, (task,)),) = [(k, v["value"]) for k, v in keys.items() if v["type"] == "list"]
    wait_for(lambda: task not in pool.redis.client.lrange(queue, 0, -1))
    wait_for(lambda: pool.gateway.generation("queued")["state"] == "done")
    assert "unregistered task" not in pool.worker.output
    assert "Traceback" not in pool.worker.output


def test_a_response_reads_as_it_did(pool):
    response = pool.seen["response"]
    assert_whole(response, pool.gateway.http.get(f"/v1/responses/{response['id']}").json())


def test_a_response_is_continued_as_the_release_continued_it(pool):
    request, then = (pool.seen["follow_up"][part] for part in ("request", "answer"))
    now = pool.gateway.http.post("/v1/responses", json=request).json()
    assert_whole(then["output"][0]["content"], now["output"][0]["content"])
    assert now["usage"]["input_tokens"] == then["usage"]["input_tokens"]


def test_a_token_still_stands_for_its_user_alone(pool):
    with pool.gateway.wire() as wire:
        wire.send("auth", token=pool.seen["token"])
        assert wire.receive()["expires_at"] == pool.seen["expires_at"]
    http, holder = pool.gateway.http, bearer(pool.seen["api_key"])
    for subject, status in [("ada", 200), ("bob", 404)]:
        token = http.post("/v1/tokens", json={"subject": subject}, headers=holder).json()["token"]
        assert http.get("/v1/generations/finished", headers=bearer(token)).status_code == status
