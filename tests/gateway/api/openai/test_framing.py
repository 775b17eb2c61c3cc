"""How answers are cut into chunks, and what a lost connection does, on every route."""

import json
import socket

import httpx
import jsonschema
import openai
import pytest

from tests.support.cluster import Process, wait_for
from tests.support.http import CALL, TOOLS, ask, body_for, payloads, stream
from tests.support.ports import free_port
from tokenwire.bus import keys

CHOICES = ["completions", "chat/completions"]
ROUTES = [*CHOICES, "responses"]


def text_in(chunk):
    (choice,) = chunk["choices"]
    return choice["text"] if "text" in choice else choice["delta"].get("content", "")


@pytest.mark.parametrize("route", CHOICES)
@pytest.mark.parametrize("usage", [False, True])
def test_one_finish_reason_per_choice_then_usage_if_asked_then_done(system, route, usage):
    body = body_for(
        route, system.script("red", "🙂").prompt, n=2, stream_options={"include_usage": usage}
    )
    *chunks, last = stream(system.gateway, route, body)
    assert last == "[DONE]"
    if usage:
        counts = chunks.pop()
        assert (counts["choices"], counts["usage"]["completion_tokens"]) == ([], 12)
    assert not any(chunk.get("usage") for chunk in chunks)
    for index in (0, 1):
        own = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [text_in(chunk) for chunk in own if text_in(chunk)] == ["red", "🙂"]
        reasons = [chunk["choices"][0]["finish_reason"] for chunk in own]
        assert reasons == [None] * (len(own) - 1) + ["stop"]


@pytest.mark.parametrize("route", CHOICES)
def test_a_failure_in_mid_reply_is_an_error_and_no_clean_end(system, route):
    body = body_for(route, system.script("abc", fault="raise", fault_at=2).prompt)
    *chunks, last = stream(system.gateway, route, body)
    assert "".join(map(text_in, chunks)) == "ab"
    assert last["error"]["code"] == "engine_error"
    assert all(chunk["choices"][0]["finish_reason"] is None for chunk in chunks)


def test_the_sdk_raises_on_a_failure(system, sdk):
    prompt = system.script("abc", fault="raise", fault_at=2).prompt
    with pytest.raises(openai.APIError, match="the model failed"):
        list(sdk.chat.completions.create(model="tiny", messages=ask(prompt), stream=True))
    for route in ROUTES:
        response = system.gateway.http.post(f"/v1/{route}", json=body_for(route, prompt))
        assert (response.status_code, response.headers["x-should-retry"]) == (500, "false")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_prompt_that_is_too_long_is_a_400_with_both_counts(system, route, streamed):
    response = system.gateway.http.post(
        f"/v1/{route}", json=body_for(route, "a" * 3000, stream=streamed)
    )
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert " 30" in error["message"]
    assert "2048" in error["message"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}', b'{"input": "\\ud800", "prompt": "\\ud800"}'])  # fmt: skip
def test_a_malformed_body_is_a_400(system, route, body):
    response = system.gateway.http.post(f"/v1/{route}", content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request")


def fill_the_worker(system, wire):
    blocker = system.script("a", gated=True)
    for _ in range(8):
        wire.send("generate", prompt=blocker.prompt)
    wire.until("started", 8)
    return blocker


def test_a_long_wait_sends_keep_alives_and_reports_a_late_error_in_the_stream(system, wire):
    blocker = fill_the_worker(system, wire)
    body = {"messages": ask("a" * 3000), "stream": True}
    with system.gateway.http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert (response.status_code, response.headers["x-accel-buffering"]) == (200, "no")
        blocker.allow()
        lines = list(response.iter_lines())
    assert ": keep-alive" in lines
    assert {line.partition(":")[0] for line in lines} == {"", "data"}
    assert payloads(lines)[-1]["error"]["code"] == "context_length_exceeded"


def post_and_leave_open(gateway, route, body):
    content = json.dumps(body).encode()
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", gateway.port))
    connection.sendall(head.encode() + content)
    return connection


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_disconnect_stops_the_model(system, route, streamed):
    script = system.script("a", gated=True)
    body = body_for(route, script.prompt, stream=streamed, max_tokens=99, n=2, ignore_eos=True)
    script.allow(1)
    with post_and_leave_open(system.gateway, route, body):
        wait_for(lambda: script.entered > script.computed >= 1)
    life_of = system.redis.client.pttl
    wait_for(lambda: all(life_of(keys.STOP + each) > 60_000 for each in system.open_addresses()))
    script.allow()
    system.wait_until_idle()
    # For each choice: the token before the stop, one that is logged, and one that is dropped.
    assert script.computed <= 3 * (2 if route in CHOICES else 1)


def test_a_disconnect_while_queued_never_reaches_the_model(system, wire):
    blocker, script = fill_the_worker(system, wire), system.script("b")
    with post_and_leave_open(system.gateway, "completions", {"prompt": script.prompt}):
        (address,) = wait_for(lambda: system.redis.client.zrange("tw1:queue:tiny", 0, -1))
    wait_for(lambda: system.gateway.generation(address.partition(".")[2])["state"] == "done")
    blocker.allow()
    wire.until("done", 8)
    wire.generate(prompt=blocker.prompt)
    assert script.entered == 0


def test_another_gateway_stops_all_choices_by_the_id_of_their_call(system, sdk):
    messages = ask(system.script("a", endless=True).prompt)
    chunks = sdk.chat.completions.create(model="tiny", messages=messages, n=10, stream=True)
    assert system.other_gateway.http.post(f"/v1/generations/{next(chunks).id}/stop").is_success
    assert [c.choices[0].finish_reason for c in chunks if c.choices[0].finish_reason] == [
        "stop"
    ] * 10


@pytest.mark.parametrize("route", ROUTES)
def test_real_requests_and_answers_fit_the_openapi_page(system, route):
    specification = system.gateway.http.get("/openapi.json").json()
    operation = specification["paths"][f"/v1/{route}"]["post"]

    def check(value, place, media="application/json"):
        jsonschema.validate(value, place["content"][media]["schema"] | specification)

    tools = {"chat/completions": TOOLS, "responses": [{"type": "function", "name": "weather"}]}
    prompt = system.script("<think>Hm</think>Well", CALL).prompt
    body = body_for(route, prompt, max_tokens=200, top_logprobs=1, tools=tools.get(route))
    body |= {"logprobs": 1} if route == "completions" else {}
    check(body, operation["requestBody"])
    with pytest.raises(jsonschema.ValidationError):
        check(body | {"temperature": "hot"}, operation["requestBody"])
    check(system.gateway.http.post(f"/v1/{route}", json=body).json(), operation["responses"]["200"])
    check(system.gateway.http.post(f"/v1/{route}", json={}).json(), operation["responses"]["4XX"])
    chunks = [chunk for chunk in stream(system.gateway, route, body) if chunk != "[DONE]"]
    for chunk in chunks[:3] + chunks[3::15] + chunks[-3:]:
        check(chunk, operation["responses"]["200"], "text/event-stream")


NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {gateway}; }} }}
}}
"""


@pytest.mark.needs("nginx")
@pytest.mark.parametrize("route", CHOICES)
def test_tokens_arrive_one_by_one_behind_nginx(system, tmp_path, route):
    port = free_port()
    (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, gateway=system.gateway.url))
    nginx = Process(["nginx", "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"], tmp_path / "log")
    script = system.script("abcdef", gated=True)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=20, trust_env=False) as http:
            nginx.wait_until(lambda: http.get("/health").is_success)
            with http.stream(
                "POST", f"/v1/{route}", json=body_for(route, script.prompt, stream=True)
            ) as response:
                texts = (text_in(c) for line in response.iter_lines() for c in payloads([line]))
                for count, letter in enumerate("abcdef", 1):
                    script.allow(count)
                    assert next(filter(None, texts)) == letter
    finally:
        nginx.kill()
