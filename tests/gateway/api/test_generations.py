import gzip
import secrets
import signal
import zlib

import pytest

from tests.support.cluster import wait_for
from tests.support.http import CALL, TOOLS, ask, numbered
from tests.support.wire import text_of
from tokenwire.bus import keys


def start(gateway, headers=None, **fields):
    response = gateway.http.post("/v1/generations", json=fields, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()["id"]


def events(gateway, id, after=None):
    headers = {"Last-Event-ID": after} if after else {}
    return gateway.http.get(f"/v1/generations/{id}/events", headers=headers)


def listed(gateway, **query):
    return [each["id"] for each in gateway.http.get("/v1/generations", params=query).json()["data"]]


def test_health_readiness_and_models_follow_the_pool(cluster):
    gateway = cluster.add_gateway()
    assert gateway.http.get("/health").json() == {"status": "ok"}
    assert gateway.http.get("/ready").status_code == 503
    with gateway.wire() as wire:
        wire.send("generate", prompt="Hello")
        assert wire.receive()["code"] == "unavailable"

        workers = [cluster.add_worker(served_name=name) for name in ("one", "two")]
        assert gateway.http.get("/ready").status_code == 200
        models = gateway.http.get("/v1/models").json()["data"]
        assert [(m["id"], m["max_model_len"]) for m in models] == [("one", 2048), ("two", 2048)]
        wire.send("generate", prompt="Hello")
        assert wire.receive()["message"] == "model: required while several are served: one, two"
        wire.generate(id="routed", prompt="Hello", model="two", max_tokens=1)
        assert gateway.generation("routed")["worker"] == workers[1].name

    for worker in workers:
        worker.signal(signal.SIGTERM)
    wait_for(lambda: gateway.http.get("/ready").status_code == 503)
    assert gateway.http.get("/v1/models").json()["data"] == []
    assert [worker.wait() for worker in workers] == [0, 0]


def test_reading_a_generation(system, wire):
    done = wire.generate(id="read", prompt=system.script("red", " blue").prompt)[-1]
    assert system.other_gateway.generation("read") == {
        "id": "read",
        "model": "tiny",
        "state": "done",
        "worker": system.worker.name,
        "chat": None,
        "metadata": None,
        "text": "red blue",
        "reasoning": "",
        "tool_calls": [],
        "timings": done["timings"],
        "usage": {"prompt_tokens": 13, "cached_tokens": 0, "completion_tokens": 3},
        "finish_reason": "eos_token",
        "error": None,
    }


def test_what_does_not_exist_is_a_404_with_an_error_body(system):
    for path in ("/v1/generations/none", "/v1/generations/a.b%20c", "/v2/nothing"):
        response = system.gateway.http.get(path)
        assert (response.status_code, response.json()["error"]["code"]) == (404, "not_found")


def test_a_stored_reply_is_whole(system):
    prompt = system.script("<think>Hm</think>Well", CALL).prompt
    metadata = {"turn": 2**63, "tags": [], "by": "é"}
    id = start(system.gateway, messages=ask(prompt), tools=TOOLS, chat="c 1/é", metadata=metadata)
    events(system.gateway, id)
    reply = system.other_gateway.generation(id)
    assert (reply["reasoning"], reply["text"].strip()) == ("Hm", "Well")
    assert (reply["chat"], reply["metadata"]) == ("c 1/é", metadata)
    (call,) = reply["tool_calls"]
    assert (call["type"], call["function"]["name"]) == ("function", "weather")
    assert call["function"]["arguments"].replace(" ", "") == '{"city":"Oslo"}'


def test_events_are_the_sockets_and_resume_from_every_id(system, wire):
    id = start(system.gateway, prompt=system.script("a日\n\nb END").prompt, stop=" ENDS")
    whole = list(numbered(events(system.other_gateway, id).text.split("\n")))
    wire.send("attach", id=id)
    frames = wire.until("done")[1:]
    assert [event for _, event in whole] == frames
    for seq, (place, _) in enumerate(whole):
        assert place == f"{seq}-{zlib.crc32(text_of(frames[: seq + 1]).encode())}"
        rest = events(system.gateway, id, place)
        assert list(numbered(rest.text.split("\n"))) == whole[seq + 1 :]
        assert rest.status_code == (204 if seq == len(whole) - 1 else 200)


@pytest.mark.parametrize(
    ("place", "status", "code"),
    [
        ("2-1", 500, "stream_lost"),
        ("99-0", 500, "stream_lost"),
        ("2", 400, "invalid_request"),
        ("2-4294967296", 400, "invalid_request"),
    ],
)
def test_a_wrong_place_is_never_resumed_from(system, place, status, code):
    id = start(system.gateway, prompt=system.script("abc").prompt)
    events(system.gateway, id)
    response = events(system.gateway, id, place)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_reading_the_events_is_watching_and_leaving_pauses(system):
    gateway = system.gateway
    id = start(gateway, prompt=system.script("a", endless=True).prompt)
    for _ in range(2):
        wait_for(lambda: gateway.generation(id)["state"] == "paused")
        paused = gateway.generation(id)
        assert paused["timings"]["total_ms"] is None
        with gateway.http.stream("GET", f"/v1/generations/{id}/events") as response:
            beyond = paused["usage"]["completion_tokens"] + 3
            assert any(event["seq"] > beyond for _, event in numbered(response.iter_lines()))
    gateway.http.delete(f"/v1/generations/{id}").raise_for_status()


def test_listing_by_chat_and_state_page_by_page(system):
    gateway, chat = system.gateway, secrets.token_hex(4)
    prompt = system.script("a").prompt
    ended = [start(gateway, prompt=prompt, chat=chat, background=True) for _ in range(5)][::-1]
    other = start(gateway, prompt=prompt, chat=chat + "x", background=True)
    open_one = start(gateway, prompt=system.script("a", endless=True).prompt, chat=chat)
    wait_for(lambda: listed(gateway, chat=chat, state="paused") == [open_one])
    wait_for(lambda: listed(system.other_gateway, chat=chat, state="done") == ended)
    assert listed(gateway, limit=3) == [open_one, other, ended[0]]
    assert listed(gateway, state="paused")[0] == open_one

    pages, query = [], {"chat": chat, "limit": 2}
    while not pages or pages[-1]["has_more"]:
        pages.append(gateway.http.get("/v1/generations", params=query).json())
        query["after"] = pages[-1]["next"]
        for each in pages[-1]["data"]:  # the place outlasts the generation that it names
            gateway.http.delete(f"/v1/generations/{each['id']}").raise_for_status()
    assert [each["id"] for page in pages for each in page["data"]] == [open_one, *ended]
    assert (len(pages), pages[-1]["data"][0]["text"], listed(gateway, chat=chat)) == (3, "a", [])


def test_a_filter_looks_past_hundreds_of_others(system):
    gateway, chat = system.gateway, secrets.token_hex(4)
    paused = start(gateway, prompt=system.script("a", endless=True).prompt, chat=chat)
    for _ in range(210):
        gateway.http.post(f"/v1/generations/{(id := secrets.token_hex(8))}/stop")
        start(gateway, id=id, prompt="Hi", chat=chat)
    wait_for(lambda: listed(gateway, chat=chat, state="paused") == [paused])
    gateway.http.delete(f"/v1/generations/{paused}")


@pytest.mark.parametrize(
    "query", ["state=over", "limit=0", "limit=101", "after=x", "chat=", "chat_id=a"]
)
def test_a_bad_query_is_named(system, query):
    response = system.gateway.http.get(f"/v1/generations?{query}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, query.split("=")[0])


def test_metadata_that_could_not_be_returned_is_refused(system):
    body = '{"prompt": "a", "metadata": {"score": [1e999]}}'
    answer = system.gateway.http.post(
        "/v1/generations", content=body, headers={"content-type": "application/json"}
    )
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "metadata")


def test_deleting_stops_the_model_tells_the_viewers_and_leaves_nothing(system, wire):
    id, script = secrets.token_hex(8), system.script("a", endless=True)
    wire.send("generate", id=id, prompt=script.prompt, chat=id)
    wire.until("token")
    deleted = system.other_gateway.http.delete(f"/v1/generations/{id}")
    assert deleted.json() == {"id": id, "deleted": True}
    assert wire.until("done")[-1]["finish_reason"] == "user_stopped"
    system.wait_until_idle()
    redis = system.redis.client
    assert list(redis.scan_iter(f"*{id}*")) == []
    for name in (keys.LIST, keys.EXPIRY):
        assert not any(
            id in e for key in redis.scan_iter(name + "*") for e in redis.zrange(key, 0, -1)
        )
    assert system.gateway.http.delete(f"/v1/generations/{id}").status_code == 404


def test_deleting_a_call_erases_all_its_choices(system):
    body = {"prompt": "Hi", "n": 3, "max_tokens": 1}
    id = system.gateway.http.post("/v1/completions", json=body).json()["id"]
    system.gateway.http.delete(f"/v1/generations/{id}").raise_for_status()
    assert list(system.redis.client.scan_iter(f"*{id}*")) == []


def test_a_compressed_body_is_refused_as_such(system):
    body, headers = gzip.compress(b'{"prompt": "Hi"}'), {"Content-Encoding": "gzip"}
    for route in ("generations", "completions", "tokens"):
        response = system.gateway.http.post(f"/v1/{route}", content=body, headers=headers)
        assert response.status_code == 400
        assert "Content-Encoding: gzip is not supported" in response.json()["error"]["message"]
