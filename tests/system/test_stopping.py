"""A stop stops the model."""

import re

import pytest

from tests.support.cluster import wait_for
from tests.support.wire import text_of
from tokenwire.bus import keys


@pytest.mark.parametrize("way", ["socket", "other gateway", "http", "key"])
def test_at_most_one_token_follows_the_stop_key(system, wire, way):
    id = "stop-" + way.replace(" ", "-")
    stop_key = keys.STOP + keys.address("", id)
    script = system.script("abcdefgh", gated=True)
    wire.send("generate", id=id, prompt=script.prompt)
    script.allow(3)
    frames = wire.until("token", 3)
    wait_for(lambda: script.entered == 4)
    if way == "socket":
        wire.send("stop", id=id)
    elif way == "other gateway":
        with system.other_gateway.wire() as other:
            other.send("stop", id=id)
            wait_for(lambda: system.redis.client.exists(stop_key))
    elif way == "http":
        assert system.other_gateway.http.post(f"/v1/generations/{id}/stop").status_code == 200
    else:
        system.redis.client.set(stop_key, 1, ex=60)
    wait_for(lambda: system.redis.client.exists(stop_key))
    script.allow()
    frames += wire.until("done")
    system.wait_until_idle()
    assert (text_of(frames), frames[-1]["finish_reason"]) == ("abcd", "user_stopped")
    assert frames[-1]["usage"]["completion_tokens"] == 4
    assert script.computed in (4, 5)  # the next step runs while this one is published
    told = wait_for(lambda: re.search(rf"{id} outcome=(.*)", system.worker.output))
    assert re.match(r"user_stopped prompt_tokens=\d+ completion_tokens=4\b", told[1])


def test_a_generation_stopped_while_queued_never_reaches_the_model(system, wire):
    blocker, queued = system.script("a", gated=True), system.script("b")
    for _ in range(8):
        wire.send("generate", prompt=blocker.prompt)
    wire.until("started", 8)
    wire.send("generate", id="queued", prompt=queued.prompt)
    assert wire.until("queued")[-1] == {"type": "queued", "id": "queued", "position": 1}
    wire.send("stop", id="queued")
    (done,) = wire.until("done")
    assert (done["id"], done["seq"], done["finish_reason"]) == ("queued", 1, "user_stopped")
    blocker.allow()
    wire.until("done", 8)
    wire.generate(prompt=blocker.prompt)  # it waits behind the stopped one
    assert queued.entered == 0


def test_a_stop_during_prefill_ends_the_prefill(system, wire):
    script = system.script("a", gated=True)
    wire.send("generate", id="prefill", prompt=script.prompt + "x" * 2000)
    wait_for(lambda: script.entered)
    system.gateway.http.post("/v1/generations/prefill/stop")
    script.allow()
    assert wire.until("done")[-1]["finish_reason"] == "user_stopped"
    assert (script.entered, script.computed) == (1, 0)


def test_a_stop_that_overtakes_its_generate_is_not_lost(system, wire):
    script = system.script("a")
    assert system.other_gateway.http.post("/v1/generations/early/stop").status_code == 404
    frames = wire.generate(id="early", prompt=script.prompt)
    assert [frame["type"] for frame in frames] == ["accepted", "done"]
    assert (frames[-1]["finish_reason"], script.entered) == ("user_stopped", 0)


def test_stops_right_after_dispatch_give_one_done_each(system, wire):
    script = system.script("a", endless=True)
    for index in range(20):
        wire.send("generate", id=f"quick-{index}", prompt=script.prompt)
        wire.send("stop", id=f"quick-{index}")
        wire.send("stop", id=f"quick-{index}")
    ends = [frame for frame in wire.until("done", 20) if frame["type"] == "done"]
    assert len({frame["id"] for frame in ends}) == 20
    assert {frame["finish_reason"] for frame in ends} == {"user_stopped"}


def test_a_late_stop_changes_nothing(system, wire):
    wire.generate(id="late", prompt=system.script("red").prompt)
    stopped = system.gateway.http.post("/v1/generations/late/stop")
    assert stopped.json() == {"id": "late", "state": "done"}
    assert system.gateway.generation("late")["finish_reason"] == "eos_token"


def test_stopping_a_paused_generation_gives_the_text_that_was_held_back(system, wire):
    script = system.script("red", " EN", "D", gated=True)
    wire.send("generate", id="held", prompt=script.prompt, stop="ENDING")
    script.allow(2)
    wire.until("token", 2)
    wire.send("detach", id="held")
    system.wait_until_unwatched("held")
    script.allow(3)
    wait_for(lambda: system.gateway.generation("held")["state"] == "paused")
    system.gateway.http.post("/v1/generations/held/stop")
    record = system.gateway.generation("held")
    assert (record["text"], record["finish_reason"]) == ("red END", "user_stopped")
    assert record["usage"]["completion_tokens"] == 3
