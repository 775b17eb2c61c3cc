"""What a release left in Redis, or handed to a user, opens whole and carries on."""

import json
import zlib
from functools import partial
from pathlib import Path

import pytest

from tests.promises.model import save_stable_model
from tests.promises.snapshot import restore
from tests.support.cluster import Cluster, wait_for
from tests.support.stand_ins import HandPool
from tests.support.wire import ids_of, seqs_of, text_of
from tokenwire.bus import keys
from tokenwire.bus.messages import MAX_STRIKES
from tokenwire.bus.upgrade import check_no_old_worker
from tokenwire.errors import SetupError

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())
RETIRED_FIELDS = {"resend_at"}  # a reservation's lease has taken its place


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


def test_a_queued_task_is_adopted_and_its_queue_removed(pool):
    wait_for(lambda: pool.gateway.generation("queued")["state"] == "done")
    assert any("model:tiny" in key for key in pool.snapshot["keys"])
    assert not pool.redis.client.keys(keys.CELERY + "*model:tiny*")
    assert "unregistered task" not in pool.worker.output
    assert "Traceback" not in pool.worker.output


def records_of(snapshot):
    stored = snapshot["keys"].items()
    return {
        key.removeprefix(keys.RECORD): each["value"]
        for key, each in stored
        if key.startswith(keys.RECORD)
    }


def test_each_field_that_the_release_wrote_is_still_written_or_is_retired(pool):
    def fields_now():
        records = map(redis.hgetall, redis.keys(keys.RECORD + "*"))
        return {name for record in records if "class" in record for name in record}

    redis, script = pool.redis.client, pool.script("ab", gated=True)
    pool.gateway.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 16})
    with pool.gateway.wire(additional_headers=bearer(pool.seen["token"])) as wire:
        wire.send("generate", id="new-one", prompt=script.prompt)
        script.allow(1)
        wire.until("token")
        written = fields_now()
        script.allow()
        wire.until("done")
    released = {name for record in records_of(pool.snapshot).values() for name in record}
    assert released - written == RETIRED_FIELDS


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def by_hand(request, tmp_path):
    """A release's Redis with no process on it, and the reply that was paused there."""
    snapshot = json.loads((request.param / "stored/redis.json").read_text())
    with Cluster(tmp_path, None) as cluster:
        restore(cluster.redis.client, snapshot)
        pool = HandPool(cluster)
        pool.claim = partial(cluster.bus.claim, fence="fence", worker="worker")
        ((pool.address, pool.record),) = [
            each for each in records_of(snapshot).items() if each[1]["state"] == "paused"
        ]
        pool.redis.hset(keys.RECORD + pool.address, "unwatched", "run")  # however slow we are
        yield pool
        pool.close()


def test_only_the_weights_that_began_a_releases_reply_continue_it(by_hand):
    by_hand.run(by_hand.bus.readmit(by_hand.address))
    assert by_hand.claim(by_hand.address, weights="other") is None
    assert by_hand.claim(by_hand.address, weights=by_hand.record["weights"])


@pytest.mark.parametrize(("on_trial", "state"), [(0, "queued"), (1, "done")])
def test_a_releases_strikes_and_trial_still_count(by_hand, on_trial, state):
    """The snapshot has no lost worker, so these are set as the release's scripts set them."""
    record = keys.RECORD + by_hand.address
    lost = {"state": "running", "fence": "old", "strikes": MAX_STRIKES - 1, "on_trial": on_trial}
    by_hand.redis.hset(record, mapping=lost)
    by_hand.redis.zadd(keys.DUE, {by_hand.address: 0})
    by_hand.redis.hset(keys.SWEEP, mapping={"ran": 2**45, "grace": 0})
    by_hand.run(by_hand.bus.sweep())
    assert by_hand.redis.hget(record, "state") == state
    if state == "queued":
        assert by_hand.claim(by_hand.address, weights=by_hand.record["weights"]).needs_isolation


def test_a_releases_group_still_closes_with_its_last_choice(by_hand):
    """Set as the release's create.lua set them for a call with several choices."""
    group = keys.address("", "call")
    by_hand.redis.hset(keys.GROUP + group, mapping={"size": 2, "open": 1})
    by_hand.redis.hset(keys.RECORD + by_hand.address, "group", group)
    assert by_hand.run(by_hand.bus.stop(by_hand.address)) == "done"
    assert by_hand.redis.hget(keys.GROUP + group, "open") == "0"
    assert by_hand.redis.pttl(keys.GROUP + group) > 0


def test_nothing_starts_beside_a_live_worker_of_the_release(by_hand):
    url, (id,) = by_hand.bus.settings.redis, by_hand.redis.zrange(keys.WORKERS, 0, -1)
    by_hand.redis.zadd(keys.WORKERS, {id: 2**45})
    with pytest.raises(SetupError, match="still running"):
        check_no_old_worker(url)
    by_hand.redis.zadd(keys.WORKERS, {id: 0})
    check_no_old_worker(url)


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
