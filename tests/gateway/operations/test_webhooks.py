import json
import threading

import openai
import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.teams import SECRET, Receiver, complete, log_lines, metric, start, using
from tokenwire.bus import keys

WEBHOOKS = openai.OpenAI(api_key="unused", webhook_secret=SECRET).webhooks


def events(receiver, id=None):
    """What has been posted, all of which OpenAI's SDK must accept."""
    posts = list(receiver.posts)
    for post in posts:
        assert WEBHOOKS.unwrap(post.body, post.headers).id == post.headers["webhook-id"]
    found = [json.loads(post.body) for post in posts]
    return [each for each in found if id in (None, each["data"]["id"])]


def test_the_end_of_an_unwatched_reply_is_posted_and_signed(teams):
    script, metadata = teams.script("a", "b"), {"order": 2**60 + 1, "tags": [], "note": "é/"}
    start(
        teams.gateway,
        "hooked-key",
        script.prompt,
        id="told",
        max_tokens=9,
        subject="ann",
        chat="c1",
        metadata=metadata,
    )
    (event,) = wait_for(lambda: events(teams.receiver, "told"))
    stored = teams.gateway.generation(
        "told", params={"subject": "ann"}, headers=using("hooked-key")
    )
    assert (event["type"], stored["text"]) == ("generation.finished", "ab")
    assert event["data"] == {
        "id": "told",
        "subject": "ann",
        "chat": "c1",
        "metadata": metadata,
        "model": "tiny",
        "finish_reason": "eos_token",
        "error": None,
        "usage": stored["usage"],
    }
    post = teams.receiver.posts[-1]
    assert post.path == "/hooked?sig=a%2Fb%3D"
    with pytest.raises(openai.InvalidWebhookSignatureError):
        WEBHOOKS.unwrap(post.body.replace(b"ann", b"eve"), post.headers)


@pytest.mark.parametrize("status", ["completed", "incomplete", "failed", "cancelled"])
def test_a_background_response_also_gets_openais_event(teams, status):
    faults = {"fault": "raise"} if status == "failed" else {}
    script = teams.script("a", endless=status != "completed", **faults)
    with openai.OpenAI(base_url=teams.gateway.url + "/v1", api_key="hooked-key") as client:
        id = client.responses.create(
            model="tiny",
            input=script.prompt,
            background=True,
            max_output_tokens=3 if status == "incomplete" else None,
        ).id
        if status == "cancelled":
            client.responses.cancel(id)
    wait_for(lambda: len(events(teams.receiver, id)) >= 2)
    assert {each["type"] for each in events(teams.receiver, id)} == {
        "generation.finished",
        f"response.{status}",
    }


def test_an_end_users_response_is_retrieved_by_what_its_event_says(teams):
    with openai.OpenAI(base_url=teams.gateway.url + "/v1", api_key="hooked-key") as client:
        id = client.responses.create(
            model="tiny",
            input=teams.script("a", "b").prompt,
            background=True,
            extra_query={"subject": "ann"},
        ).id
        wait_for(lambda: len(events(teams.receiver, id)) >= 2)
        posted = {each["type"]: each["data"] for each in events(teams.receiver, id)}
        query = {"subject": posted["response.completed"]["subject"]}
        assert client.responses.retrieve(id, extra_query=query).output_text == "ab"


def test_a_receiver_that_hangs_holds_up_neither_streams_nor_other_keys(teams):
    released = threading.Event()
    teams.receiver.answer = lambda post: 200 if post.path != "/stuck" or released.wait(120) else 500
    try:
        assert complete(teams.gateway, "stuck-key", n=40).is_success
        wait_for(lambda: sum(post.path == "/stuck" for post in teams.receiver.posts) >= 32)
        assert complete(teams.gateway, "stuck-key").is_success
        id = start(teams.gateway, "hooked-key").json()["id"]
        wait_for(lambda: events(teams.receiver, id))
        assert metric(teams.gateway, 'webhooks_pending{key="stuck"}') == 41
    finally:
        released.set()
    wait_for(lambda: metric(teams.gateway, 'webhooks_pending{key="stuck"}') == 0, interval=0.1)
    assert (
        len({post.headers["webhook-id"] for post in teams.receiver.posts if post.path == "/stuck"})
        == 41
    )


@pytest.fixture(scope="module")
def pool(tmp_path_factory, model_folder):
    with Cluster(tmp_path_factory.mktemp("webhooks"), model_folder()) as pool:
        pool.add_worker()
        yield pool


def add_gateway(pool, name, receiver, **settings):
    path = pool.folder / f"{name}.toml"
    path.write_text(
        f'[{name}]\nkeys = ["key"]\nwebhook = {{ url = "{receiver.url}", secret = "{SECRET}" }}'
    )
    return pool.add_gateway(keys_file=path, log_format="json", **settings)


def test_each_arrives_though_its_receiver_was_down_and_its_gateway_was_killed(pool):
    killed = threading.Event()
    receiver = Receiver(lambda post: killed.wait(120) and 200)
    first = add_gateway(pool, "shop", receiver, background_retention=0.2)
    ids = [start(first, "key").json()["id"] for _ in range(5)]
    wait_for(
        lambda: (metric(first, 'webhooks_total{key="shop",outcome="failed"}') or 0) >= 10,
        interval=0.1,
    )
    # By the second tries, their retention is long over.
    assert [first.generation(id, headers=using("key"))["state"] for id in ids] == ["done"] * 5
    assert first.http.delete(f"/v1/generations/{ids[0]}", headers=using("key")).is_success
    with receiver:
        wait_for(lambda: len(receiver.posts) >= 5)
        first.kill()
        killed.set()
        unanswered, receiver.posts = events(receiver), []
        second = add_gateway(pool, "shop", receiver)
        wait_for(lambda: metric(second, 'webhooks_pending{key="shop"}') == 0, interval=0.1)
    assert {each["data"]["id"] for each in events(receiver)} == set(ids)
    assert all(each in events(receiver) for each in unanswered)
    wait_for(lambda: not any(pool.record(id, "shop") for id in ids))
    assert not pool.redis.client.keys(keys.WEBHOOK + "*")
    second.kill()


def test_a_redirect_is_not_followed_and_the_tries_end(pool):
    with Receiver(lambda post: 307) as receiver:
        gateway = add_gateway(pool, "moved", receiver, webhook_timeout=2)
        id = start(gateway, "key").json()["id"]
        (line,) = wait_for(lambda: log_lines(gateway, level="error"))
    assert (line["generation"], line["key"], line["reason"]) == (id, "moved", "status 307")
    assert {post.path for post in receiver.posts} == {"/"} and len(receiver.posts) <= 4
    assert metric(gateway, 'webhooks_total{key="moved",outcome="dropped"}') == 1
    assert metric(gateway, 'webhooks_pending{key="moved"}') == 0
