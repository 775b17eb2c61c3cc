"""Tokens arrive live, and every way to end is reached."""

import pytest

from tests.support.cluster import wait_for
from tests.support.models import END, EOS
from tests.support.wire import ids_of, seqs_of, text_of


def test_the_frames_of_a_reply(system, wire):
    script = system.script("Hello", " world")
    frames = wire.generate(id="shape", ref=7, prompt=script.prompt)
    timings = frames[-1].pop("timings")
    assert frames[1].pop("system_fingerprint") == system.bus.workers()[0].weights
    usage = {"prompt_tokens": 13, "cached_tokens": 0, "completion_tokens": 3}
    assert [frame.pop("id") for frame in frames] == ["shape"] * 6
    assert frames == [
        {"type": "accepted", "seq": 0, "model": "tiny", "ref": 7},
        {"type": "started", "seq": 1, "prompt_tokens": 13},
        {"type": "token", "seq": 2, "token_id": script.ids[0], "text": "Hello"},
        {"type": "token", "seq": 3, "token_id": script.ids[1], "text": " world"},
        {"type": "token", "seq": 4, "token_id": EOS, "text": ""},
        {"type": "done", "seq": 5, "finish_reason": "eos_token", "text": "", "usage": usage},
    ]
    assert 0 <= timings["queue_ms"] <= timings["first_token_ms"] <= timings["total_ms"]


def test_each_token_arrives_before_the_next_may_be_computed(system, wire):
    script = system.script("abcdefgh", gated=True)
    wire.send("generate", prompt=script.prompt)
    for count, letter in enumerate("abcdefgh", 1):
        script.allow(count)
        assert wire.until("token")[-1]["text"] == letter
        assert script.computed == count


@pytest.mark.parametrize("eos", [EOS, END])
def test_any_eos_id_ends_the_reply_and_has_no_text(system, wire, eos):
    frames = wire.generate(prompt=system.script("red", eos, " blue").prompt)
    assert (text_of(frames), frames[-1]["finish_reason"]) == ("red", "eos_token")
    assert ids_of(frames)[-1] == eos


def test_ignore_eos_runs_to_max_length(system, wire):
    script = system.script("red", EOS, " blue", "red")
    frames = wire.generate(prompt=script.prompt, ignore_eos=True, max_tokens=3)
    assert (text_of(frames), frames[-1]["finish_reason"]) == ("red blue", "max_length")


def test_a_full_context_is_max_length(wire):
    frames = wire.generate(prompt=[5] * 2044, max_tokens=100, ignore_eos=True)
    assert (len(ids_of(frames)), frames[-1]["finish_reason"]) == (4, "max_length")


@pytest.mark.parametrize("stop", ["ENDING", ["ENDING"], [*(f"x{i}" for i in range(99)), "ENDING"]])
def test_no_piece_shows_part_of_a_stop_string(system, wire, stop):
    script = system.script("red", " EN", "D", "ING", " blue")
    frames = wire.generate(prompt=script.prompt, stop=stop)
    assert [frame["text"] for frame in frames[2:]] == ["red", " ", "", "", ""]
    assert frames[-1]["finish_reason"] == "stop_sequence"
    assert script.computed == 4


@pytest.mark.parametrize("stop", [[], None, "der"])
def test_no_stop_string(system, wire, stop):
    assert text_of(wire.generate(prompt=system.script("red", " blue").prompt, stop=stop)) == (
        "red blue"
    )


def test_text_held_back_at_the_end_comes_with_done(system, wire):
    script = system.script("red", " EN", "D")
    frames = wire.generate(prompt=script.prompt, stop="ENDING", max_tokens=3)
    assert (text_of(frames), frames[-1]["text"]) == ("red END", "END")


def test_a_split_character_arrives_whole(system, wire):
    frames = wire.generate(prompt=system.script("☕", "🙂").prompt, logprobs=True)
    assert [frame["text"] for frame in frames[2:9]] == ["", "", "☕", "", "", "", "🙂"]
    assert bytes(byte for frame in frames[2:9] for byte in frame["bytes"]).decode() == "☕🙂"


@pytest.mark.parametrize("fault", ["raise", "nan"])
def test_a_failure_in_the_model_ends_its_own_stream_only(system, wire, fault):
    healthy = system.script("abc", endless=True)
    wire.send("generate", id=f"healthy-{fault}", prompt=healthy.prompt, max_tokens=60)
    wait_for(lambda: healthy.computed)
    failing = system.script("abc", fault=fault, fault_at=2)
    wire.send("generate", id=f"failing-{fault}", prompt=failing.prompt)
    frames = wire.until("done", 2)
    failed = [frame for frame in frames if frame["id"].startswith("failing")]
    assert text_of(failed) == "ab"
    assert (failed[-1]["finish_reason"], failed[-1]["error"]["code"]) == ("error", "engine_error")
    cause = "logits are not finite" if fault == "nan" else "the model failed"
    lines = system.worker.output.splitlines()
    assert [line for line in lines if cause in line and f"failing-{fault}" in line]
    assert text_of([frame for frame in frames if frame not in failed]) == "abc" * 20
    assert text_of(wire.generate(prompt=system.script("red").prompt)) == "red"


def test_a_timeout_is_an_error(system, wire):
    frames = wire.generate(prompt=system.script("a", endless=True).prompt, timeout=0.3)
    assert frames[-1]["error"] == {
        "code": "timeout",
        "message": "not finished within its timeout of 0.3 s",
    }


def test_many_generations_share_a_socket_and_wait_for_slots(wire):
    options = {"max_tokens": 20, "ignore_eos": True, "prompt": "Hello"}
    for seed in range(30):
        wire.send("generate", id=f"many-{seed}", seed=seed, **options)
    frames = wire.until("done", 30)
    replies = [[frame for frame in frames if frame["id"] == f"many-{seed}"] for seed in range(30)]
    assert all(seqs_of(reply) == list(range(23)) for reply in replies)
    assert len({tuple(ids_of(reply)) for reply in replies}) == 30
    assert ids_of(wire.generate(seed=7, **options)) == ids_of(replies[7])


def test_a_64_bit_seed_is_not_rounded(wire):
    options = {"max_tokens": 20, "ignore_eos": True, "prompt": "Hello"}
    replies = [ids_of(wire.generate(seed=2**64 - n, **options)) for n in (1, 2, 1)]
    assert replies[0] == replies[2] != replies[1]


def test_two_workers_share_the_load(cluster):
    workers = [cluster.add_worker(max_batch=2) for _ in range(2)]
    gateway = cluster.add_gateway()
    script = cluster.script("red", gated=True)
    with gateway.wire() as wire:
        for index in range(5):
            wire.send("generate", id=str(index), prompt=script.prompt)
        wire.until("started", 4)
        holders = [gateway.generation(index)["worker"] for index in range(5)]
        assert [holders.count(worker.name) for worker in workers] == [2, 2]
        script.allow()
        assert text_of(wire.until("done", 5)) == "red" * 5
