"""Continuing and hurrying a reply, as each dialect shows them."""

import pytest

from tests.support.cluster import wait_for
from tests.support.dialects import DIALECTS, SOCKETS
from tests.support.http import ask, payloads
from tests.support.teams import mint, using


def test_inherited_tokens_count_as_prompt_in_each_dialects_usage(system):
    prompt = system.script("<think>Hmm</think>abcdef").prompt
    for name, dialect in DIALECTS.items():
        if name in ("generations", "ui"):  # their usage is the protocol's own
            continue
        cut = dialect.post(system.gateway, prompt, max_tokens=9).json()
        whole = dialect.post(system.gateway, prompt, max_tokens=12, continue_from={"id": cut["id"]})
        before, after = cut["usage"], whole.json()["usage"]
        read = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
        assert sum(after.get(each, 0) - before.get(each, 0) for each in read) == 9, name
        assert after.get("completion_tokens", after.get("output_tokens")) == 12
        if name == "responses":
            thought = [
                each["output_tokens_details"]["reasoning_tokens"] for each in (before, after)
            ]
            assert thought == [2, 1]


@pytest.mark.parametrize("name", ["chat", "completions"])
def test_every_answer_and_chunk_says_which_weights_answered(system, wire, name):
    expected = wire.generate(prompt="Hi", max_tokens=1)[1]["system_fingerprint"]
    whole = DIALECTS[name].post(system.gateway, "Hi", max_tokens=2).json()
    options = {"max_tokens": 2, "n": 2, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, _ = payloads(DIALECTS[name].post(system.gateway, "Hi", **options).text.split("\n"))
    assert {each["system_fingerprint"] for each in (whole, *chunks)} == {expected}


@pytest.mark.parametrize("way", ["frame", "route"])
def test_thinking_is_ended_from_another_gateway(system, wire, way):
    script = system.script("<think>", "a" * 40, gated=True)
    wire.send("generate", id=f"hurried-{way}", messages=ask(script.prompt), max_tokens=30)
    script.allow(9)
    wait_for(lambda: system.gateway.generation(f"hurried-{way}").get("reasoning") == "aa")
    if way == "route":
        answer = system.other_gateway.http.post("/v1/generations/hurried-route/end_thinking")
        assert answer.json() == {"id": "hurried-route", "state": "running"}
    else:
        with system.other_gateway.wire() as other:
            other.send("end_thinking", id="hurried-frame")
            other.send("end_thinking", id="nobody", ref=1)
            assert other.receive().items() >= {"code": "not_found", "ref": 1}.items()
    script.allow()
    wire.until("done")
    reply = system.gateway.generation(f"hurried-{way}")
    assert len(reply["reasoning"].strip()) <= 4 < len(reply["text"])


def test_a_token_for_one_generation_may_hurry_it(teams):
    http, body = (
        teams.gateway.http,
        {"id": "own", "prompt": "Hi", "subject": "ann", "max_tokens": 1},
    )
    assert http.post("/v1/generations", json=body, headers=using("plain-key")).is_success
    token = using(mint(teams.gateway, "plain-key", "ann", generation="own"))
    assert http.post("/v1/generations/own/end_thinking", headers=token).status_code == 200


def test_a_response_that_is_not_stored_is_listed_without_its_text(system):
    script = system.script("abc", gated=True)
    script.allow(2)
    body = {"input": script.prompt, "store": False, "stream": True}
    with system.gateway.http.stream("POST", "/v1/responses", json=body) as answer:
        lines = answer.iter_lines()
        next(line for line in lines if "output_text.delta" in line)
        (listed,) = system.gateway.http.get("/v1/generations?state=running").json()["data"]
        assert (listed["id"][:5], listed["text"]) == ("resp_", "")
        script.allow()


def test_a_dialects_own_name_for_the_end_user_counts_if_the_key_says_so(system):
    keys_file = system.folder / "users.toml"
    keys_file.write_text('[proxy]\nkeys = ["a"]\nuser_is_subject = true\n[app]\nkeys = ["b"]\n')
    gateway = system.add_gateway(keys_file=keys_file)
    callers = [DIALECTS[name] for name in ("completions", "chat", "responses", "messages")]
    callers.append(SOCKETS["responses socket"])
    for key, expected in (("a", len(callers)), ("b", 0)):
        for dialect in callers:
            named = {"metadata": {"user_id": "ann"}} if dialect is callers[3] else {"user": "ann"}
            dialect.call(gateway, "Hi", using(key), max_tokens=1, **named)
        listed = gateway.http.get("/v1/generations?subject=ann", headers=using(key)).json()
        assert len(listed["data"]) == expected
    gateway.kill()
