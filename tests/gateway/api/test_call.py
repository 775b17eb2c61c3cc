"""What every HTTP dialect gets from one place: `Idempotency-Key`, `subject`, `chat`, `store`."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import pytest

from tests.support.cluster import wait_for
from tests.support.dialects import DIALECTS
from tests.support.http import ask, payloads
from tests.support.proxy import Forwarder
from tests.support.teams import using
from tests.support.wire import text_of

KEY = "a-key-for-calls"
every_dialect = pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)


@pytest.fixture(scope="module")
def locked(_standing_system):
    gateway = _standing_system.add_gateway(api_keys=f"calls:{KEY}")
    gateway.http.headers.update(using(KEY))
    yield gateway
    gateway.kill()


def once():
    return {"Idempotency-Key": secrets.token_hex(8)}


def listed(gateway, **query):
    return gateway.http.get("/v1/generations", params=query).json()["data"]


def test_the_sdk_retries_through_another_gateway_and_the_reply_is_generated_once(system):
    dying, script = system.add_gateway(), system.script("abcdefgh", gated=True)
    chat = secrets.token_hex(4)
    with (
        Forwarder(lambda: [dying.port, system.gateway.port]) as balancer,
        openai.OpenAI(base_url=f"{balancer.url}/v1", api_key="unused") as sdk,
        ThreadPoolExecutor() as threads,
    ):
        call = threads.submit(
            sdk.chat.completions.with_raw_response.create,
            model="tiny",
            messages=ask(script.prompt),
            extra_headers=once(),
            extra_body={"chat": chat},
        )
        script.allow(4)
        wait_for(lambda: [each["text"] for each in listed(system.gateway, chat=chat)] == ["abcd"])
        dying.kill()
        script.allow()
        response = call.result(60)
    assert response.retries_taken == 1
    choice = response.parse().choices[0]
    assert (choice.message.content, choice.finish_reason) == ("abcdefgh", "stop")
    (generation,) = listed(system.gateway, chat=chat)
    assert generation["usage"]["completion_tokens"] == 9
    assert script.computed <= 10  # a pause may drop the token in hand


@every_dialect
def test_a_retry_gets_the_same_reply_at_no_new_compute(system, dialect):
    script, headers, chat = system.script("abc"), once(), secrets.token_hex(4)
    options = {"headers": headers, "chat": chat}
    first = dialect.call(system.gateway, script.prompt, **options)
    assert dialect.call(system.other_gateway, script.prompt, **options) == first
    assert (first.text, script.computed) == ("abc", 4)
    other = dialect.post(system.gateway, "Something else", **options)
    assert (other.status_code, other.headers["x-should-retry"]) == (409, "false")


def test_a_call_with_a_key_pauses_on_a_disconnect_and_its_retry_carries_on(system):
    script, headers, gateway = system.script("ab" * 130, gated=True), once(), system.gateway
    script.allow(5)
    body = {"prompt": script.prompt, "max_tokens": 260, "stream": True}
    with gateway.http.stream("POST", "/v1/completions", json=body, headers=headers) as response:
        id = payloads([next(response.iter_lines())])[0]["id"]
    system.wait_until_unwatched(id)
    script.allow()
    wait_for(lambda: gateway.generation(id)["state"] != "running")
    assert gateway.generation(id)["state"] == "paused"
    retry = system.other_gateway.http.post("/v1/completions", json=body, headers=headers)
    chunks = payloads(retry.text.split("\n"))[:-1]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "ab" * 130
    assert {chunk["id"] for chunk in chunks} == {id}


def test_a_key_covers_every_prompt_and_choice_of_its_call(system):
    headers, body = once(), {"prompt": ["a", "b"], "max_tokens": 1}
    for change, status in [
        ({}, 200),
        ({}, 200),
        ({"prompt": ["a", "c"]}, 409),
        ({"n": 2}, 409),
        ({"prompt": "a"}, 409),
    ]:
        response = system.gateway.http.post("/v1/completions", json=body | change, headers=headers)
        assert response.status_code == status, change


@every_dialect
@pytest.mark.parametrize("place", ["body", "query"])
def test_a_reply_for_a_subject_is_that_users_with_its_chat_and_metadata(
    system, locked, dialect, place
):
    user, chat = secrets.token_hex(4), secrets.token_hex(4)
    subject = {"subject": user} if place == "body" else {"params": {"subject": user}}
    dialect.call(locked, system.script("abc").prompt, chat=chat, metadata={"a": "b"}, **subject)
    assert listed(locked, chat=chat) == listed(locked, chat=chat, subject="another") == []
    token = locked.http.post("/v1/tokens", json={"subject": user}).json()["token"]
    (own,) = locked.http.get("/v1/generations", headers=using(token)).json()["data"]
    assert (own["text"], own["chat"], own["metadata"]) == ("abc", chat, {"a": "b"})
    assert listed(locked, subject=user) == [own]


@pytest.mark.parametrize("subject", ["", 5, "a" * 257, "half of \ud83d"], ids=range(4))
def test_a_bad_subject_is_named(system, locked, subject):
    body = json.dumps({"prompt": "Hi", "subject": subject})
    for route in ("generations", "completions", "generations/any/stop"):
        response = locked.http.post(f"/v1/{route}", content=body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "subject")


def test_a_subject_in_the_body_of_a_stop_and_of_a_delete(system, locked):
    body = {"prompt": system.script("a", endless=True).prompt, "subject": "ann"}
    path = "/v1/generations/" + locked.http.post("/v1/generations", json=body).json()["id"]
    for method, url in [("POST", path + "/stop"), ("DELETE", path)]:
        assert locked.http.request(method, url).status_code == 404
        assert locked.http.request(method, url, json={"subject": "ann"}).status_code == 200


def test_the_streams_of_a_removed_key_end(system, tmp_path):
    keys_file = tmp_path / "keys.toml"
    keys_file.write_text(f'[gone]\nkeys = ["{KEY}"]')
    gateway = system.add_gateway(keys_file=keys_file)
    gateway.http.headers.update(using(KEY))
    body = {"prompt": system.script("a", gated=True).prompt, "stream": True}
    with gateway.http.stream("POST", "/v1/completions", json=body) as plain:
        (generation,) = listed(gateway)
        with gateway.http.stream("GET", f"/v1/generations/{generation['id']}/events") as events:
            keys_file.write_text("")
            assert payloads(plain.iter_lines())[-1]["error"]["code"] == "unauthorized"
            with suppress(httpx.RemoteProtocolError):
                events.read()
    assert system.record(generation["id"], "gone")["finish_reason"] == "error"
    gateway.kill()


def test_a_subject_on_the_socket(system, locked):
    id = secrets.token_hex(4)
    with locked.wire(additional_headers=using(KEY)) as wire:
        wire.send("generate", id=id, subject="bob", prompt=system.script("a", endless=True).prompt)
        frames = wire.until("token")
        wire.send("stop", id=id)
        frames += wire.until("done")
        assert frames[-1]["finish_reason"] == "user_stopped"
        wire.send("attach", id=id)
        assert wire.receive()["code"] == "not_found"
        wire.send("attach", id=id, subject="bob")
        assert wire.until("done")[1:] == frames
    assert locked.generation(id, params={"subject": "bob"})["text"] == text_of(frames)


def test_one_id_of_two_subjects_on_a_socket_is_refused_and_the_first_goes_on(system, locked):
    id, script = secrets.token_hex(4), system.script("abc", gated=True)
    with locked.wire(additional_headers=using(KEY)) as wire:
        wire.send("generate", id=id, subject="ann", prompt=script.prompt)
        wire.send("generate", id=id, subject="bob", prompt="Hi", max_tokens=1)
        frames = wire.until("error")
        assert frames[-1]["code"] == "conflict"
        script.allow()
        assert text_of(frames[:-1] + wire.until("done")) == "abc"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("retriable", [False, True])
def test_a_response_that_is_not_stored_is_kept_only_for_a_retry(system, stream, retriable):
    gateway, script, headers = system.gateway, system.script("abc"), once() if retriable else {}
    body = {"input": script.prompt, "store": False, "stream": stream}

    def respond():
        text = gateway.http.post("/v1/responses", json=body, headers=headers).text
        whole = payloads(text.split("\n"))[0]["response"] if stream else json.loads(text)
        return whole["id"]

    id = respond()
    for path in (f"generations/{id}", f"generations/{id}/events", f"responses/{id}"):
        assert gateway.http.get(f"/v1/{path}").status_code == 404
    with gateway.wire() as wire:
        wire.send("attach", id=id)
        assert wire.receive()["code"] == "not_found"
    if retriable:
        assert (respond(), script.computed) == (id, 4)
    else:
        wait_for(lambda: not list(system.redis.client.scan_iter(f"*{id}*")))
