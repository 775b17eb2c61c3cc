"""A stream outlives its worker and its gateway."""

import json
import signal

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.cluster import wait_for
from tests.support.http import CALL, TOOLS, ask, payloads
from tests.support.models import save_model
from tests.support.wire import ids_of, seqs_of, text_of
from tokenwire.bus import keys
from tokenwire.deltas import Parts

SCHEMA = {
    "type": "array",
    "items": {"enum": ["red", "green", "blue"]},
    "minItems": 25,
    "maxItems": 25,
}


def of(frames, id):
    return [frame for frame in frames if frame["id"] == id]


def test_another_worker_carries_on_inside_a_stop_string_a_character_a_schema_and_a_call(cluster):
    first = cluster.add_worker(step_seconds=0.02)
    gateway = cluster.add_gateway()
    scripts = {
        "stop": cluster.script("a" * 38, " EN", "D", "ING", " blue", gated=True),
        "character": cluster.script("a" * 38, "🙂", "!"),
        "call": cluster.script(CALL),
        "gate": cluster.script("a" * 50, gated=True),
    }
    sampled = {"prompt": "Hi", "seed": 4, "json_schema": SCHEMA, "presence_penalty": 0.5}
    with gateway.wire() as wire:
        # Gates hold the whole engine: first until all are in, then after the 40th token of "stop".
        wire.send("generate", id="gate", prompt=scripts["gate"].prompt)
        wait_for(lambda: scripts["gate"].entered)
        frames = wire.until("started")
        for id, request in {
            "stop": {"prompt": scripts["stop"].prompt, "stop": "ENDING"},
            "character": {"prompt": scripts["character"].prompt},
            "call": {"messages": ask(scripts["call"].prompt), "tools": TOOLS[1:] + TOOLS[:1]},
            "schema": sampled,
        }.items():
            wire.send("generate", id=id, **request)
            frames += wire.until("started")
        scripts["stop"].allow(40)
        scripts["gate"].allow()
        wait_for(lambda: cluster.record("stop")["tail"] == '"text":"END"')
        assert cluster.record("character")["tail"] == '"text":"\ufffd"'
        first.kill()
        scripts["stop"].allow()
        wait_for(
            lambda: gateway.generation("stop")["state"] == "queued"
        )  # with no worker, it waits
        second = cluster.add_worker()
        frames += wire.until("done", 5)
        unbroken = wire.generate(**sampled)

    for id in (*scripts, "schema"):
        assert seqs_of(of(frames, id)) == list(range(len(of(frames, id))))
        assert gateway.generation(id)["worker"] == second.name
    assert text_of(of(frames, "stop")) == "a" * 38 + " "
    assert text_of(of(frames, "character")) == "a" * 38 + "🙂!"
    assert ids_of(of(frames, "schema")) == ids_of(unbroken)
    assert len(json.loads(text_of(of(frames, "schema")))) == 25
    parts = Parts()
    for frame in of(frames, "call"):
        parts.add(frame)
    assert [call["function"] for call in parts.tool_calls] == [
        {"name": "weather", "arguments": '{"city": "Oslo"}'}
    ]


def test_a_worker_that_wakes_from_a_freeze_is_fenced_out(cluster):
    frozen, gateway = cluster.add_worker(), cluster.add_gateway()
    script = cluster.script("abcdef", gated=True)
    with gateway.wire() as wire:
        wire.send("generate", id="x", prompt=script.prompt)
        script.allow(2)
        frames = wire.until("token", 2)
        frozen.signal(signal.SIGSTOP)
        other = cluster.add_worker()
        wait_for(lambda: gateway.generation("x")["worker"] == other.name)
        other.signal(signal.SIGSTOP)
        script.allow(3)
        frozen.signal(signal.SIGCONT)
        wait_for(lambda: script.computed == 3)
        wait_for(lambda: (info := cluster.info(frozen)) and info.tokens_computed == 3)
        record = cluster.record("x")
        assert record["seq"] == "3" or record["worker"] == frozen.name  # unless it claimed anew
        other.signal(signal.SIGCONT)
        script.allow()
        frames += wire.until("done")
    assert (text_of(frames), seqs_of(frames)) == ("abcdef", list(range(10)))


def test_sigterm_hands_streams_over_and_the_last_worker_finishes_them(cluster):
    first, gateway = cluster.add_worker(), cluster.add_gateway()
    script = cluster.script("abc", endless=True, gated=True)
    with gateway.wire() as wire:
        for id in "xyz":
            wire.send("generate", id=id, prompt=script.prompt, max_tokens=150)
        frames = wire.until("started", 3)
        script.allow(5)
        last = cluster.add_worker()
        first.signal(signal.SIGTERM)
        wait_for(lambda: cluster.info(first).draining)
        script.allow(100)
        assert first.wait() == 0
        wait_for(lambda: {gateway.generation(id)["worker"] for id in "xyz"} == {last.name})
        assert not any(int(cluster.record(id).get("strikes", 0)) for id in "xyz")
        last.signal(signal.SIGTERM)
        wait_for(lambda: cluster.info(last).draining)
        cluster.redis.client.client_pause(2500)  # longer than a call waits
        script.allow()
        frames += wire.until("done", 3)
    assert [text_of(of(frames, id)) for id in "xyz"] == ["abc" * 50] * 3
    assert (last.wait(), script.computed) == (0, 450)


def test_a_hung_engine_gives_up_its_streams_and_exits_but_a_slow_one_keeps_them(cluster):
    hung, gateway = cluster.add_worker(hang_timeout=3.5), cluster.add_gateway()
    with gateway.wire() as wire:
        wire.send(
            "generate", id="x", prompt=cluster.script("abcd", fault="hang", fault_at=2).prompt
        )
        frames = wire.until("token", 2)
        fence, since = cluster.record("x")["fence"], int(cluster.record("x")["last_token"]) // 1000
        cluster.add_worker()
        wait_for(lambda: cluster.record("x")["fence"] != fence)
        assert cluster.redis.client.time()[0] - since >= 3  # more than a lease
        assert text_of(frames + wire.until("done")) == "abcd"
    assert hung.wait() == 1


def test_a_request_that_kills_three_workers_fails_and_its_batch_mates_do_not(cluster):
    worker, gateway = cluster.add_worker(), cluster.add_gateway()
    ids = ("culprit", "mate", "other")
    poison, innocent = cluster.script(fault="crash", gated=True), cluster.script("abc", gated=True)
    with gateway.wire() as wire:
        for id, script in zip(ids, (poison, innocent, innocent), strict=True):
            wire.send("generate", id=id, prompt=script.prompt)
            wire.until("started")
        for strikes in range(3):
            wait_for(lambda: {cluster.record(id)["state"] for id in ids} == {"running"})
            if strikes < 2:  # the gates see to it that nobody has gained a token
                worker.kill()
            else:
                innocent.allow()
                poison.allow()
                assert worker.wait() == -signal.SIGKILL
            wait_for(lambda: "running" not in {cluster.record(id)["state"] for id in ids})
            worker.start()
        frames = wire.until("done", 3)
    assert "3 workers died on this request" in of(frames, "culprit")[-1]["error"]["message"]
    assert text_of(of(frames, "mate")) == text_of(of(frames, "other")) == "abc"


def test_other_weights_never_continue_a_reply_which_fails_instead(cluster, tmp_path):
    worker, gateway = cluster.add_worker(), cluster.add_gateway()
    other_model = save_model(tmp_path / "other", seed=1)
    script = cluster.script("abc", gated=True)
    with gateway.wire() as wire:
        wire.send("generate", id="x", prompt=script.prompt)
        script.allow(1)
        frames = wire.until("token")
        worker.kill()
        script.allow()
        stranger = cluster.add_worker(model=other_model)
        wait_for(lambda: cluster.record("x")["state"] != "running")
        assert (
            cluster.bus.claim(keys.address("", "x"), "f", "w", cluster.info(stranger).weights)
            is None
        )
        wait_for(lambda: "stranded" in cluster.record("x"))
        cluster.redis.client.hset(keys.RECORD + keys.address("", "x"), "stranded", 0)
        frames += wire.until("done")
    assert (text_of(frames), frames[-1]["error"]["code"]) == ("a", "unavailable")
    assert "outcome=" not in stranger.output


def test_a_gateway_that_is_told_to_leave_sends_sockets_away_and_drains_http(cluster):
    cluster.add_worker()
    gateway = cluster.add_gateway(drain_timeout=2)
    prompt = cluster.script("a", endless=True).prompt

    def call(count):
        body = {"prompt": prompt, "max_tokens": count, "stream": True}
        return gateway.http.stream("POST", "/v1/completions", json=body)

    with gateway.wire() as wire, call(2000) as long, call(10) as short:
        gateway.signal(signal.SIGTERM)
        with pytest.raises(ConnectionClosed) as closed:
            wire.receive()
        assert closed.value.rcvd.code == 1012
        assert payloads(short.iter_lines())[-1] == "[DONE]"
        assert payloads(long.iter_lines())[-1]["error"]["code"] == "unavailable"
    gateway.wait()
    assert "Traceback" not in gateway.output


def test_a_plain_http_generation_fails_once_its_gateway_has_died(cluster):
    cluster.add_worker()
    dying, other = cluster.add_gateway(), cluster.add_gateway(outage_timeout=1)
    body = {"prompt": cluster.script("a", endless=True).prompt, "max_tokens": 2000, "stream": True}
    with dying.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        id = payloads([next(lines)])[0]["id"]
        dying.kill()
    assert wait_for(lambda: other.generation(id)["finish_reason"]) == "error"
    assert other.generation(id)["error"]["code"] == "unavailable"
