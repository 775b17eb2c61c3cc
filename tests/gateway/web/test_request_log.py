import json
import logging

import pytest
from websockets.sync.client import connect

from tests.support.cluster import wait_for
from tests.support.teams import complete, log_lines, mint, using
from tokenwire.logs import _Formatter, about

SUBJECT = 'ann\nstatus=200 "x"\u2028'


def test_a_call_has_one_line_whose_id_the_caller_and_the_worker_see(teams):
    headers = using("plain-key") | {"X-Request-ID": "order 7"}
    body = {"prompt": teams.script("a").prompt, "stream": True}
    answer = teams.gateway.http.post(
        "/v1/completions", json=body, params={"subject": SUBJECT}, headers=headers
    )
    assert answer.headers["x-request-id"] == "order 7"
    (line,) = wait_for(lambda: log_lines(teams.gateway, request_id="order 7"))
    assert (
        line.items()
        >= {
            "level": "info",
            "key": "plain",
            "subject": SUBJECT,
            "method": "POST",
            "route": "/v1/completions",
            "status": 200,
        }.items()
    )
    assert line["duration_ms"] >= 0
    (attempt,) = wait_for(lambda: log_lines(teams.worker, request_id="order 7"))
    assert attempt["generation"] == line["generation"]


def test_refusals_are_logged_by_their_route_alone(teams):
    token = mint(teams.gateway, "plain-key", "ann", generation="a")
    for path, headers, expected in [
        (
            f"/v1/generations/b/events?token={token}",
            {},
            ("plain", "/v1/generations/{id}/events", 403),
        ),
        ("/v1/models", using("wrong-key") | {"X-Request-ID": "x" * 201}, (None, "/v1/models", 401)),
        ("/v1/models", {"Origin": "https://elsewhere.example"}, (None, None, 403)),
        ("/v1/plain-key", {}, (None, None, 404)),
    ]:
        answer = teams.gateway.http.get(path, headers=headers)
        id = answer.headers["x-request-id"]
        (line,) = wait_for(lambda id=id: log_lines(teams.gateway, request_id=id, level="info"))
        assert (line.get("key"), line.get("route"), line["status"]) == expected and len(id) == 24
        assert line["error"] == answer.json()["error"]["code"]


@pytest.mark.parametrize("stream", [False, True])
def test_what_a_worker_refuses_or_fails_is_logged_with_its_code(teams, stream):
    failing = teams.script("a", "b", fault="raise", fault_at=1)
    for prompt, expected in [
        ("word " * 20_000, (400, "context_length_exceeded")),
        (failing.prompt, (200 if stream else 500, "engine_error")),
    ]:
        answer = complete(teams.gateway, "plain-key", prompt, stream=stream)
        id = answer.headers["x-request-id"]
        (line,) = wait_for(lambda id=id: log_lines(teams.gateway, request_id=id, level="info"))
        assert (line["status"], line["error"]) == expected


def test_each_refusal_on_the_responses_socket_has_a_line(teams):
    url = teams.gateway.url.replace("http", "ws") + "/v1/responses"
    with connect(url, additional_headers=using("plain-key")) as socket:
        id = socket.response.headers["x-request-id"]
        for fields in ({"stream_id": 7}, {"subject": 7}, {"temperature": "hot"}):
            socket.send(json.dumps({"type": "response.create", "input": "Hi", **fields}))
            assert json.loads(socket.recv(60))["type"] == "error"
    wait_for(lambda: log_lines(teams.gateway, request_id=id, status=101))
    lines = log_lines(teams.gateway, request_id=id, method="response.create", key="plain")
    assert [(each["status"], each["error"]) for each in lines] == [(400, "invalid_request")] * 3


def test_each_generation_on_a_socket_has_a_line(teams):
    with teams.gateway.wire(additional_headers=using("narrow-key")) as wire:
        id = wire.socket.response.headers["x-request-id"]
        wire.generate(id="logged", prompt="Hi", max_tokens=1, subject="ann")
        for fields in ({"priority": "high"}, {"temperature": "hot"}):
            wire.send("generate", prompt="Hi", **fields)
            wire.until("error")
    wait_for(lambda: log_lines(teams.gateway, request_id=id, status=101))
    lines = log_lines(teams.gateway, request_id=id, key="narrow", route="/v1/ws")
    assert [
        (each["method"], each["status"], each.get("error"), each.get("subject")) for each in lines
    ] == [
        ("generate", 200, None, "ann"),
        ("generate", 403, "forbidden", None),
        ("generate", 400, "invalid_request", None),
        ("GET", 101, None, None),
    ]
    assert lines[0]["generation"] == "logged"


def test_a_subject_stays_one_value_in_a_line_of_text():
    record = logging.makeLogRecord(
        {"msg": "request", "levelname": "INFO", **about(None, subject=SUBJECT, status=429)}
    )
    assert (
        _Formatter("gateway", as_json=False)
        .format(record)
        .endswith(r'request subject="ann\nstatus=200 \"x\"\u2028" status=429')
    )
