import json

import pytest

from tests.support.http import ask
from tests.support.teams import complete, mint, start, using

SYSTEM = "Talk of boats."


def chat(gateway, credential, **fields):
    body = {"messages": ask("Hi"), "max_tokens": 2, "seed": 1, **fields}
    return gateway.http.post("/v1/chat/completions", json=body, headers=using(credential))


def outcome(answer):
    return answer.status_code, answer.json().get("error", {}).get("param")


def test_a_key_and_a_token_see_and_use_only_their_models(teams):
    gateway = teams.gateway
    for credential in (
        "elsewhere-key",
        mint(gateway, "elsewhere-key", "ann"),
        mint(gateway, "plain-key", "ann", models=["a", "b"]),
    ):
        assert gateway.http.get("/v1/models", headers=using(credential)).json()["data"] == []
        assert outcome(complete(gateway, credential, model="tiny")) == (403, "model")
        assert not complete(gateway, credential).is_success
    assert complete(gateway, mint(gateway, "narrow-key", "ann", models=["tiny"])).is_success
    wider = gateway.http.post(
        "/v1/tokens", json={"subject": "ann", "models": ["big"]}, headers=using("narrow-key")
    )
    assert wider.status_code == 403


def test_max_tokens_is_the_ceiling_and_the_default_of_all_choices_together(teams):
    token = mint(teams.gateway, "plain-key", "ann", max_tokens=6)
    for n in (1, 3):
        answer = chat(teams.gateway, token, max_tokens=None, n=n, ignore_eos=True)
        assert answer.json()["usage"]["completion_tokens"] == 6
    for fields in (
        {"max_tokens": 7},
        {"max_tokens": 4, "n": 2},
        {"max_tokens": None, "n": 7},
        {"max_tokens": 4, "prompt": ["a", "b"]},
    ):
        assert outcome(complete(teams.gateway, token, **fields)) == (403, "max_tokens")


def test_the_lower_ceiling_on_priority_holds_and_lowers_the_default(teams):
    gateway = teams.gateway
    low, high = (mint(gateway, "narrow-key", "ann", max_priority=each) for each in ("low", "high"))
    for credential, priority in (("narrow-key", "high"), (high, "high"), (low, "normal")):
        assert outcome(complete(gateway, credential, priority=priority)) == (403, "priority")
    assert complete(gateway, high, priority="normal").is_success
    assert start(gateway, low, id="lowered").is_success
    assert teams.record("lowered", "narrow:ann")["rank"] == "3"


def test_a_system_prompt_leads_and_cannot_be_replaced(teams):
    gateway, token = teams.gateway, mint(teams.gateway, "plain-key", "ann", system=SYSTEM)
    imposed = chat(gateway, token).json()
    written = chat(
        gateway, "plain-key", messages=[{"role": "system", "content": SYSTEM}, *ask("Hi")]
    ).json()
    assert imposed["choices"] == written["choices"]
    assert imposed["usage"]["prompt_tokens"] == written["usage"]["prompt_tokens"]
    for fields in (
        {"messages": [{"role": "system", "content": "No."}, *ask("Hi")]},
        {"messages": [*ask("Hi"), {"role": "developer", "content": "No."}]},
        {"chat_template_kwargs": {"system_message": "No."}},
    ):
        assert chat(gateway, token, **fields).status_code == 403, fields
    assert outcome(complete(gateway, token)) == (403, "prompt")
    assert outcome(start(gateway, token, None, messages=ask("Hi"), echo=True)) == (403, "echo")

    def respond(**fields):
        return gateway.http.post(
            "/v1/responses",
            json={"input": "Hi", "max_output_tokens": 2, **fields},
            headers=using(token),
        )

    assert respond(instructions="No.").status_code == 403
    assert respond(previous_response_id=respond().json()["id"]).status_code == 200


def test_a_keys_holder_starts_a_reply_that_only_its_token_may_watch_from_a_url(teams):
    gateway, script = teams.gateway, teams.script("a", "b")
    for id in ("shown", "unshown"):
        assert start(gateway, "plain-key", script.prompt, id=id, subject="ann").is_success
    token, general = (
        mint(gateway, "plain-key", "ann", generation="shown"),
        mint(gateway, "plain-key", "ann"),
    )
    events = gateway.http.get("/v1/generations/shown/events", params={"token": token}).text
    data = [json.loads(line[5:]) for line in events.split("\n") if line.startswith("data:")]
    assert "".join(each.get("text", "") for each in data) == "ab"
    assert gateway.http.post("/v1/generations/shown/stop", headers=using(token)).status_code == 200
    for method, path in [
        ("GET", "generations/unshown/events"),
        ("POST", "generations/unshown/stop"),
        ("DELETE", "generations/shown"),
        ("GET", "generations"),
        ("GET", "usage"),
        ("GET", "models"),
    ]:
        assert (
            gateway.http.request(method, f"/v1/{path}", headers=using(token)).status_code == 403
        ), path
    assert complete(gateway, token).status_code == 403
    for credential in (general, "plain-key", "eyJ"):
        assert (
            gateway.http.get(
                "/v1/generations/shown/events", params={"token": credential}
            ).status_code
            == 401
        )

    def read(credential, **query):
        return gateway.http.get(
            "/v1/generations/shown", params=query, headers={"x-api-key": credential}
        ).status_code

    assert [
        read(general),
        read("plain-key-2", subject="ann"),
        read("plain-key"),
        read("env-key", subject="ann"),
    ] == [200, 200, 404, 404]
    assert [
        read(general, subject="bob"),
        read("plain-key", subject=""),
        read("plain-key", subject="a" * 257),
    ] == [403, 400, 400]


@pytest.mark.parametrize(
    "subject", ["", "a" * 257, 7, ["ann"], "half an emoji \ud83d"], ids=range(5)
)
def test_a_bad_subject_is_named(teams, subject):
    for route, fields in (("generations", {"prompt": "Hi"}), ("tokens", {})):
        body = json.dumps({"subject": subject, **fields})
        answer = teams.gateway.http.post(f"/v1/{route}", content=body, headers=using("plain-key"))
        assert outcome(answer) == (400, "subject")


@pytest.mark.parametrize(
    "claim",
    [
        {"models": []},
        {"models": "tiny"},
        {"max_tokens": 0},
        {"max_priority": "top"},
        {"system": ""},
        {"system": "a" * 7000},
        {"generation": "a b"},
        {"max_token": 5},
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_bad_claim_is_named(teams, claim):
    answer = teams.gateway.http.post(
        "/v1/tokens", json={"subject": "ann", **claim}, headers=using("plain-key")
    )
    assert outcome(answer) == (400, next(iter(claim)))
