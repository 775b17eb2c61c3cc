"""A stream outlives its connection, and costs nothing while nobody watches."""

import zlib

from tests.support.cluster import wait_for
from tests.support.wire import ids_of, seqs_of, text_of


def test_a_dropped_socket_pauses_and_another_gateway_resumes(cluster):
    worker = cluster.add_worker()
    first, second = cluster.add_gateway(), cluster.add_gateway()
    request = {"prompt": "Hello", "seed": 3, "max_tokens": 300, "ignore_eos": True, "stop": "zzz"}
    request |= {"repetition_penalty": 1.2, "frequency_penalty": 0.1, "top_p": 0.95}
    gate = cluster.script("a" * 300, gated=True)  # holds the engine, and so paces the other reply
    with second.wire() as wire:
        wire.send("generate", id="gate", prompt=gate.prompt, background=True)
        wait_for(lambda: gate.entered)
    with first.wire() as wire:
        wire.send("generate", id="cut", **request)
        before = wire.until("started")
        wait_for(lambda: gate.allow(gate.computed + 1) or cluster.record("cut").get("first_token"))
        gate.allow(gate.computed + 10)
        before += wire.until("token", 10)
        wire.cut()

    def paused_after_one_more_step():
        gate.allow(gate.computed + 1)
        return second.generation("cut")["state"] == "paused"

    wait_for(paused_after_one_more_step, interval=0.25)
    gate.allow()
    computed = second.generation("cut")["usage"]["completion_tokens"]
    wait_for(lambda: second.generation("gate")["state"] == "done")
    wait_for(lambda: cluster.info(worker).busy == 0)
    assert computed < 300

    with second.wire() as wire:
        unbroken = wire.generate(**request)
        expected = gate.computed + computed + 300
        wait_for(lambda: cluster.info(worker).tokens_computed >= expected)
        assert (
            cluster.info(worker).tokens_computed <= expected + 1
        )  # the step under way at the pause
        wire.send("attach", id="cut", after=11, crc=zlib.crc32(text_of(before).encode()), ref="r")
        attached, *after = wire.until("done")
    assert (attached["type"], attached["ref"]) == ("attached", "r")
    assert attached["last_seq"] == computed + 1
    assert seqs_of(before + after) == list(range(303))
    assert ids_of(before + after) == ids_of(unbroken)
    assert text_of(before + after) == text_of(unbroken)


def test_several_viewers_see_the_same_events(system, wire):
    script = system.script("abcdef", gated=True)
    wire.send("generate", id="shared", prompt=script.prompt)
    script.allow(2)
    frames = wire.until("token", 2)
    with system.gateway.wire() as near, system.other_gateway.wire() as far:
        for viewer in (near, far):
            viewer.send("attach", id="shared")
            attached = {"type": "attached", "id": "shared", "state": "running", "last_seq": 3}
            assert viewer.receive() == attached
        script.allow()
        frames += wire.until("done")
        assert near.until("done") == far.until("done") == frames


def test_one_viewer_leaving_does_not_pause_another(system, wire):
    wire.send("generate", id="stays", prompt=system.script("a", endless=True).prompt)
    wire.until("token")
    with system.gateway.wire() as other:
        other.send("attach", id="stays")
        other.until("token")
    fence = system.record("stays")["fence"]
    wire.until("token", 200)  # at least two seconds of them
    assert system.record("stays")["fence"] == fence
    wire.send("stop", id="stays")


def test_a_background_generation_runs_to_its_end_unwatched(system):
    script = system.script("a", endless=True)
    with system.gateway.wire() as wire:
        wire.send("generate", id="alone", prompt=script.prompt, background=True, max_tokens=200)
        wire.until("accepted")
    wait_for(lambda: system.gateway.generation("alone")["state"] == "done")
    record = system.other_gateway.generation("alone")
    assert (record["text"], record["worker"]) == ("a" * 200, system.worker.name)


def test_a_timeout_counts_paused_time(system, wire):
    wire.send("generate", id="slow", prompt=system.script("a", endless=True).prompt)
    wire.send("detach", id="slow")
    wait_for(lambda: system.gateway.generation("slow").get("state") == "paused")
    system.run_out_of_time("slow")
    wait_for(lambda: system.gateway.generation("slow")["state"] == "done")
    assert system.gateway.generation("slow")["error"]["code"] == "timeout"


def test_a_repeated_generate_attaches_and_a_different_one_conflicts(system, wire):
    script = system.script("red", " blue")
    first = wire.generate(id="twice", prompt=script.prompt)
    with system.other_gateway.wire() as other:
        assert other.generate(id="twice", prompt=script.prompt, seed=None) == first
        other.send("generate", id="twice", prompt=script.prompt, max_tokens=5)
        assert other.receive()["code"] == "conflict"
    assert script.computed == 3


def test_a_place_that_the_log_does_not_hold_is_stream_lost(system, wire):
    wire.generate(id="place", prompt=system.script("red", " blue").prompt)
    for place in ({"after": 2, "crc": zlib.crc32(b"rod")}, {"after": 6}):
        wire.send("attach", id="place", **place)
        assert wire.receive()["code"] == "stream_lost"
    wire.send("attach", id="place", after=5, crc=zlib.crc32(b"red blue"))
    assert wire.receive() == {"type": "attached", "id": "place", "state": "done", "last_seq": 5}


def test_a_log_longer_than_a_page_is_replayed_whole(system, wire):
    live = wire.generate(id="long", prompt="Hello", max_tokens=1300, ignore_eos=True)
    wire.send("attach", id="long")
    assert wire.until("done")[1:] == live
    assert system.gateway.generation("long")["text"] == text_of(live)
