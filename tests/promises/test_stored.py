"""What a release left in Redis, or handed to a user, opens whole and carries on."""

import json
import time
import zlib
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import pytest

from tests.promises.model import save_stable_model
from tests.promises.snapshot import DAY_MS, records_of, restore
from tests.support.cluster import Cluster, wait_for
from tests.support.http import ask
from tests.support.teams import Receiver, start, using
from tests.support.wire import ids_of, seqs_of, text_of

RELEASES = ["1225521", "ef94408"]  # oldest first
RETIRED_FIELDS = {"resend_at"}  # a reservation's lease has taken its place
STATES = {"finished": "done", "stopped": "done", "failed": "done", "paused": "paused"}
STATES |= {"queued": "queued", "reserved": "queued"}


@pytest.fixture(scope="module")
def pool_of(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(upgraded(name, tmp_path_factory.mktemp(name))))


@pytest.fixture(params=RELEASES)
def pool(request, pool_of):
    return pool_of(request.param)


# The first release had no keys file, claims, usage, lists or webhooks.
with_teams = pytest.mark.parametrize("pool", RELEASES[1:], indirect=True)


@contextmanager
def upgraded(release, folder):
    """Today's gateway and worker, started on a release's Redis. `seen` is what its user saw."""
    stored = Path(__file__).with_name("releases") / release / "stored"
    with Cluster(folder, save_stable_model(folder / "model")) as pool, Receiver() as receiver:
        pool.receiver = receiver
        pool.seen = seen = json.loads((stored / "seen.json").read_text())
        pool.snapshot = json.loads((stored / "redis.json").read_text())
        keys = seen.get("keys_file", f'[app]\nkeys = ["{seen["api_key"]}"]')
        (folder / "keys.toml").write_text(keys.replace("RECEIVER", receiver.url))
        # The first worker of a run starts slowly, and the stored deadlines must not pay for it.
        pool.add_worker().kill()
        pool.redis.client.flushall()
        if (left := DAY_MS - pool.now() % DAY_MS) < 60_000:  # a budget ends at midnight
            time.sleep(left / 1000)
        pool.day = datetime.now(UTC).date().isoformat()
        restore(pool.redis.client, pool.snapshot)
        pool.gateway = pool.add_gateway(keys_file=folder / "keys.toml")
        pool.gateway.http.headers.update(using(seen["token"]))
        with pool.gateway.wire(additional_headers=using(seen["token"])) as wire:
            look_before_any_worker(pool, wire)
            pool.worker = pool.add_worker()
            pool.call_frames = wire.until("done", len(calls_of(seen)))
        yield pool
        assert "Traceback" not in pool.gateway.output + pool.worker.output


def look_before_any_worker(pool, wire):
    gateway, seen = pool.gateway, pool.seen
    for id in calls_of(seen):
        wire.send("attach", id=id)
    pool.found = {id: gateway.generation(id) for id in seen["generations"]}
    pool.lists = {
        query: gateway.http.get(f"/v1/generations{query}").json()["data"]
        for query in seen.get("lists", [])
    }
    pool.usage = usage_of(pool, "auditor-key")
    pool.at_a_limit = {
        (name, subject): start(gateway, f"{name}-key", subject=subject)
        for name in seen.get("at_a_limit", [])
        for subject in ("ada", "bob")
    }


def calls_of(seen):
    """The generations whose callers were waiting for an answer: a count, and two choices."""
    if "group" not in seen:
        return []
    return [seen["count"]["id"], *(f"{seen['group']['id']}-{index}" for index in range(2))]


def usage_of(pool, key):
    answer = pool.gateway.http.get("/v1/usage", params={"from": pool.day}, headers=using(key))
    return answer.json().get("data")


@pytest.fixture
def wire(pool):
    with pool.gateway.wire(additional_headers=using(pool.seen["token"])) as wire:
        yield wire


def cut_to(old, new):
    """`new` without the fields that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: cut_to(old[name], new[name]) for name in old if name in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(cut_to, old, new))
    return new


def assert_whole(old, new):
    assert cut_to(old, new) == old


def test_each_generation_reads_as_it_did(pool):
    for id, then in pool.seen["generations"].items():
        now = pool.found[id]
        if id == "running":  # unless the sweep has already found that its worker is gone
            assert now["state"] in ("running", "queued")
            now = now | {"state": "running", "worker": then["worker"]}
        assert now.get("state") == STATES.get(id, id), now
        assert_whole(then, now)


def test_each_ended_generation_replays_frame_for_frame(pool, wire):
    for id in pool.seen["frames"].keys() - pool.seen["unbroken"].keys():
        wire.send("attach", id=id)
        attached, *frames = wire.until("done")
        assert (attached["state"], attached["last_seq"]) == ("done", frames[-1]["seq"])
        assert_whole([each for each in pool.seen["frames"][id] if "seq" in each], frames)


def test_a_repeated_request_is_still_known_for_the_same_one(pool, wire):
    frames = wire.generate(id="finished", **pool.seen["requests"]["finished"])
    assert_whole(pool.seen["frames"]["finished"], frames)


def test_each_unfinished_generation_ends_as_an_unbroken_run_did(pool, wire):
    for id in pool.seen["unbroken"]:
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
    (queue,) = (key for key, each in pool.snapshot["keys"].items() if each["type"] == "list")
    wait_for(lambda: not pool.redis.client.exists(queue))
    assert not pool.redis.client.keys("*:celery:*model:tiny*")
    assert "unregistered task" not in pool.worker.output
    assert "Traceback" not in pool.worker.output


@pytest.mark.parametrize("pool", RELEASES[:1], indirect=True)
def test_each_field_that_the_first_release_wrote_is_still_written_or_is_retired(pool):
    def fields_now():
        records = map(redis.hgetall, redis.keys("*:record:*"))
        return {name for record in records if "class" in record for name in record}

    redis, script = pool.redis.client, pool.script("ab", gated=True)
    pool.gateway.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 16})
    with pool.gateway.wire(additional_headers=using(pool.seen["token"])) as wire:
        wire.send("generate", id="new-one", prompt=script.prompt)
        script.allow(1)
        wire.until("token")
        written = fields_now()
        script.allow()
        wire.until("done")
    released = {name for record in records_of(pool.snapshot).values() for name in record}
    assert released - written == RETIRED_FIELDS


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
    http, holder = pool.gateway.http, using(pool.seen["api_key"])
    for subject, status in [("ada", 200), ("bob", 404)]:
        token = http.post("/v1/tokens", json={"subject": subject}, headers=holder).json()["token"]
        assert http.get("/v1/generations/finished", headers=using(token)).status_code == status


@with_teams
def test_each_turn_of_a_chain_reads_as_it_did(pool):
    for turn in pool.seen["chain"]:
        assert_whole(turn, pool.gateway.http.get(f"/v1/responses/{turn['id']}").json())


@with_teams
def test_a_count_and_a_group_of_choices_end_as_they_did(pool):
    count, *choices = (
        [frame for frame in pool.call_frames if frame["id"] == id] for id in calls_of(pool.seen)
    )
    assert count[-1]["usage"]["prompt_tokens"] == pool.seen["count"]["input_tokens"]
    assert count[-1]["usage"]["completion_tokens"] == 0
    assert list(map(text_of, choices)) == pool.seen["group"]["texts"]
    stop = pool.gateway.http.post(f"/v1/generations/{pool.seen['group']['id']}/stop")
    assert stop.json()["state"] == "done"


@with_teams
def test_lists_hold_what_they_did_in_their_order(pool):
    for query, then in pool.seen["lists"].items():
        now = [each["id"] for each in pool.lists[query]]
        if query == "?state=queued":  # where the sweep may have put it by now
            now = [id for id in now if id != "running"]
        assert now == then != [], query


@with_teams
def test_an_old_list_takes_new_entries_and_goes_by_pages(pool):
    start(pool.gateway, pool.seen["token"], id="newest", chat="order").raise_for_status()
    ids, query = [], {"chat": "order", "limit": 1}
    while query.get("after", True):
        page = pool.gateway.http.get("/v1/generations", params=query).json()
        ids += [each["id"] for each in page["data"]]
        query["after"] = page["next"]
    assert ids == ["newest", *pool.seen["lists"]["?chat=order"]]


@with_teams
def test_usage_is_kept_and_what_was_open_adds_to_it_once(pool):
    assert_whole([row | {"day": pool.day} for row in pool.seen["usage"]], pool.usage)
    wait_for(
        lambda: pool.gateway.generation("untold", headers=using("hooked-key"))["finish_reason"]
    )
    requests = [row["requests"] for row in usage_of(pool, "hooked-key")]
    assert sum(requests) == 1 + sum(r["requests"] for r in pool.usage if r["key"] == "hooked") == 3


@with_teams
def test_budgets_rates_and_open_work_still_count(pool):
    assert len(pool.at_a_limit) == 10
    for (name, subject), answer in pool.at_a_limit.items():
        is_free = name.startswith("user-") and subject == "bob"
        assert answer.status_code == (200 if is_free else 429), (name, subject, answer.text)
        assert is_free or answer.json()["error"]["code"] == "rate_limited"


@with_teams
def test_pending_webhooks_arrive_and_so_does_that_of_what_was_open(pool):
    def delivered():
        events = {post.headers["webhook-id"]: json.loads(post.body) for post in pool.receiver.posts}
        return len(events) >= 4 and {(e["type"], e["data"]["id"]): e for e in events.values()}

    events = wait_for(delivered)
    for then in pool.seen["webhooks"]:
        now = events.pop((then["type"], then["data"]["id"]))
        assert_whole(then | {"id": now["id"]}, now)  # an id is made from a time that has been moved
    (last,) = events.values()
    assert (last["data"]["id"], last["data"]["metadata"]) == ("untold", {"order": 4})


@with_teams
@pytest.mark.parametrize(
    ("claim", "within", "beyond"),
    [
        ("max_tokens", {"max_tokens": 3}, {"max_tokens": 4}),
        ("max_priority", {"priority": "low"}, {"priority": "normal"}),
        ("system", {"prompt": None, "messages": ask("Hi")}, {"prompt": "Hi"}),
    ],
)
def test_a_claim_still_bounds_a_request(pool, claim, within, beyond):
    token = pool.seen["confined"][claim]
    assert start(pool.gateway, token, **within).status_code == 200
    assert start(pool.gateway, token, **beyond).status_code == 403


@with_teams
def test_a_claim_still_hides_other_models_and_generations(pool):
    http, tokens = pool.gateway.http, pool.seen["confined"]
    assert http.get("/v1/models", headers=using(tokens["models"])).json()["data"] == []
    assert start(pool.gateway, tokens["models"], model="tiny").status_code == 403
    for id, status in [("finished", 200), ("stopped", 403)]:
        answer = http.get(f"/v1/generations/{id}/events", headers=using(tokens["generation"]))
        assert answer.status_code == status


@with_teams
def test_a_turn_outlives_the_deletion_of_those_before_it(pool):
    """Last, since it deletes what other tests read."""
    for turn in pool.seen["chain"][:-1]:
        pool.gateway.http.delete(f"/v1/responses/{turn['id']}").raise_for_status()
    test_a_response_is_continued_as_the_release_continued_it(pool)
