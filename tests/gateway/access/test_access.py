import subprocess

import jwt
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.support.cluster import TOKENWIRE, environment, wait_for
from tests.support.teams import mint, using
from tests.support.wire import text_of
from tokenwire import TokenwireError

KEYS = {"ann": "ann-key-old", "ann2": "ann-key-new", "bob": "bob:key"}
APP = "https://app.example.com"


@pytest.fixture(scope="module")
def locked(_standing_system):
    keys = "ann:ann-key-old, ann : ann-key-new ,bob:bob:key"
    gateway = _standing_system.add_gateway(api_keys=keys, cors_origins=APP + "/", log_level="debug")
    yield gateway
    gateway.kill()
    assert not any(
        secret in gateway.output for secret in (*KEYS.values(), "eyJ", "@@", "Traceback")
    )


def assert_turned_away(wire):
    assert wire.until("error")[-1]["code"] == "unauthorized"
    with pytest.raises(ConnectionClosed) as closed:
        wire.receive()
    assert closed.value.rcvd.code == 4401


def test_every_route_under_v1_needs_a_key(locked):
    paths = locked.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path.startswith("/v1")]
    assert len(routes) >= 10
    for method, path in routes:
        for headers in ({}, using("wrong-key"), {"Authorization": "Basic ann-key-old"}):
            response = locked.http.request(method, path.replace("{id}", "x"), headers=headers)
            assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthorized")
            assert "-key" not in response.text
    assert locked.http.get("/ready").status_code == 200


def test_a_socket_needs_a_key_in_its_header_or_first_frame(system, locked):
    with locked.wire() as wire:
        wire.send("generate", prompt="Hello")
        assert_turned_away(wire)
    with locked.wire() as wire:
        wire.send("auth", token="wrong")
        assert_turned_away(wire)
    with locked.wire(additional_headers=using("wrong")) as wire:
        assert_turned_away(wire)
    with locked.wire() as wire:
        wire.send("auth", token=KEYS["bob"], ref=1)
        assert wire.receive() == {"type": "authenticated", "expires_at": None, "ref": 1}
        assert text_of(wire.generate(prompt=system.script("red").prompt)) == "red"
    with pytest.raises(TokenwireError, match="unauthorized"):
        locked.client().generate("Hello")


def test_only_its_owner_can_read_attach_to_or_stop_a_generation(system, locked):
    eve = mint(locked, KEYS["ann"], "eve")
    strangers = [
        KEYS["ann"],
        KEYS["bob"],
        mint(locked, KEYS["ann"], "joe"),
        mint(locked, KEYS["bob"], "eve"),
    ]
    body = {"input": system.script("a", endless=True).prompt, "background": True}
    id = locked.http.post("/v1/responses", json=body, headers=using(eve)).json()["id"]
    for stranger in map(using, strangers):
        for method, path in (
            ("GET", f"generations/{id}"),
            ("POST", f"generations/{id}/stop"),
            ("GET", f"responses/{id}"),
            ("GET", f"responses/{id}?stream=true"),
            ("POST", f"responses/{id}/cancel"),
        ):
            assert locked.http.request(method, f"/v1/{path}", headers=stranger).status_code == 404
        chained = {"input": "More", "previous_response_id": id}
        assert locked.http.post("/v1/responses", json=chained, headers=stranger).status_code == 404
        with locked.wire(additional_headers=stranger) as wire:
            for command in ("attach", "stop"):
                wire.send(command, id=id)
                assert wire.receive()["code"] == "not_found"
    # The same end user, with a token from the key that replaces the first.
    again = using(mint(locked, KEYS["ann2"], "eve"))
    wait_for(lambda: locked.generation(id, headers=again)["state"] != "queued")
    assert locked.generation(id, headers=again)["state"] == "running"
    assert (
        locked.http.post(f"/v1/responses/{id}/cancel", headers=again).json()["status"]
        == "cancelled"
    )


def test_a_prefix_is_reused_under_one_key_only(system, locked):
    def cached(credential):
        stream = locked.client(api_key=credential).generate("private " * 10, max_tokens=1)
        list(stream)
        return stream.usage["cached_tokens"]

    credentials = [KEYS["ann"], KEYS["bob"], mint(locked, KEYS["ann"], "eve")]
    assert [cached(credential) for credential in credentials] == [0, 0, 64]


def test_a_token_can_be_neither_altered_nor_used_to_mint(locked):
    token = mint(locked, KEYS["ann"], "eve")
    claims = jwt.decode(token, options={"verify_signature": False}) | {"sub": "joe"}
    for forged in (jwt.encode(claims, None, "none"), jwt.encode(claims, "k" * 32)):
        assert locked.http.get("/v1/models", headers=using(forged)).status_code == 401
    assert (
        locked.http.post("/v1/tokens", json={"subject": "joe"}, headers=using(token)).status_code
        == 403
    )


def test_a_socket_ends_with_its_token_unless_that_is_refreshed(system, locked):
    def brief():
        return mint(locked, KEYS["ann"], "eve", expires_in=2)

    script = system.script("ab", gated=True)
    stream = locked.client(api_key=brief).generate(script.prompt)
    lasting, token = (mint(locked, KEYS["ann"], "eve", expires_in=each) for each in (600, 4))
    with locked.wire(additional_headers=using(token)) as refreshed:
        refreshed.send("auth", token=lasting)
        assert refreshed.receive()["type"] == "authenticated"
        with locked.wire(additional_headers=using(token)) as lapsing:
            assert_turned_away(lapsing)
        assert "expired" in locked.http.get("/v1/models", headers=using(token)).text
        script.allow()
        assert "".join(each.text for each in stream) == "ab"
        assert text_of(refreshed.generate(prompt=script.prompt)) == "ab"
        refreshed.send("auth", token=KEYS["bob"])
        assert_turned_away(refreshed)


def test_a_foreign_page_cannot_drive_an_open_gateway(system):
    gateway, foreign = system.gateway, "https://foreign.example"
    body = '{"prompt": "Hi", "max_tokens": 1}'
    rebound = {"Host": "foreign.example", "Origin": "http://foreign.example"}
    for headers in (
        {"Origin": foreign},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        rebound,
    ):
        response = gateway.http.post("/v1/completions", content=body, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (403, "forbidden")
    with pytest.raises(InvalidStatus, match="403"):
        gateway.wire(origin=foreign)
    assert gateway.http.post(
        "/v1/completions", content=body, headers={"Origin": gateway.url}
    ).is_success
    with gateway.wire(origin=gateway.url) as wire:
        assert wire.generate(prompt="Hi", max_tokens=1)


def test_a_listed_origin_gets_cors_headers(locked):
    asking = {
        "Access-Control-Request-Method": "DELETE",
        "Access-Control-Request-Headers": "authorization,x-api-key,last-event-id,idempotency-key",
    }
    preflight = locked.http.options("/v1/chat/completions", headers={"Origin": APP} | asking)
    refused = locked.http.get("/v1/models", headers={"Origin": APP})
    assert (preflight.status_code, refused.status_code) == (200, 401)
    assert {each.headers["access-control-allow-origin"] for each in (preflight, refused)} == {APP}


@pytest.mark.parametrize("command", ["gateway", "up"])
@pytest.mark.process
def test_with_no_keys_only_loopback_is_served(command):
    result = subprocess.run(
        [*TOKENWIRE, command, "--host", "0.0.0.0"],
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert "set TOKENWIRE_API_KEYS=name:key, or give --allow-anonymous" in result.stderr
