import asyncio
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from tests.support.cluster import TOKENWIRE, Cluster, environment, wait_for
from tests.support.diffusion import MASK, Gate, rest_of_alphabet
from tests.support.http import ask, body_for, payloads, stream
from tests.support.models import EOS
from tests.support.wire import ids_of, seqs_of, text_of
from tokenwire import AsyncClient, Draft
from tokenwire.protocol import MASK_TEXT

ROUTES = ["chat/completions", "completions"]
COPY = "hagbeddcfa"


@pytest.fixture(scope="module")
def _pool(tmp_path_factory, copier, counter):
    with Cluster(tmp_path_factory.mktemp("diffusion"), counter) as cluster:
        cluster.gate, cluster.gateway = Gate(cluster.folder), cluster.add_gateway()
        cluster.add_worker(served_name="copier", model=copier)
        cluster.add_worker(served_name="counter")
        cluster.add_worker(served_name="uncached", block_cache=False)
        cluster.add_worker(served_name="slow", model=copier, threshold=2)  # a token per pass
        yield cluster


@pytest.fixture
def pool(_pool):
    yield _pool
    _pool.gate.allow()
    assert "Traceback" not in _pool.gateway.output


@pytest.fixture
def wire(pool):
    with pool.gateway.wire() as wire:
        yield wire


def begin(pool, wire, **fields):
    """Starts a generation that has had no pass yet."""
    pool.gate.allow(0)
    wire.send("generate", **{"model": "slow", "prompt": COPY, "drafts": True} | fields)
    return wire.until("started")


def passes(pool, wire, first, last):
    frames = []
    for nfe in range(first, last + 1):
        pool.gate.allow(nfe)
        frames += wire.until("draft")
    return frames


def screens(events):
    """The text after each snapshot, for a client that drops those which a new one overlaps."""
    ranges, shown = {}, []
    for event in events:
        if event != "[DONE]" and event["event"] == "buffer_snapshot":
            new = range(event["token_offset"], event["token_offset"] + len(event["token_ids"]))
            ranges = {old: text for old, text in ranges.items() if not set(old) & set(new)}
            ranges[new] = event["text"]
            shown.append("".join(ranges[each] for each in sorted(ranges, key=min)))
    return shown


def appended(chunks):
    choices = [choice for chunk in chunks[:-1] for choice in chunk["choices"]]
    return "".join(c["text"] if "text" in c else c["delta"].get("content", "") for c in choices)


@pytest.mark.parametrize("model", ["copier", "counter", "uncached"])
def test_known_answers_in_fewer_passes_than_tokens(pool, wire, model):
    answers = {prompt: rest_of_alphabet(prompt) for prompt in ("ab", "cde", "fghi", "jklmn")}
    if model == "copier":
        answers = {prompt: prompt for prompt in (COPY, "aabbccddee", "hgfedcbahg")}
    alone = [wire.generate(model=model, prompt=prompt) for prompt in answers]
    for prompt in answers:
        begin(pool, wire, model=model, prompt=prompt, id=model + prompt, drafts=False)
    pool.gate.allow()
    mixed = wire.until("done", len(answers))
    together = [[frame for frame in mixed if frame["id"] == model + p] for p in answers]
    for frames, answer in zip(alone + together, [*answers.values()] * 2, strict=True):
        assert (text_of(frames), frames[-1]["finish_reason"]) == (answer, "eos_token")
        assert frames[-1]["nfe"] < len(ids_of(frames)) / 2
        assert all("seq" in frame for frame in frames)  # no drafts unless asked for


def test_drafts_sharpen(pool, wire):
    frames = begin(pool, wire, id="sharpen") + passes(pool, wire, 1, 11) + wire.until("done")
    drafts = [frame for frame in frames if frame["type"] == "draft"]
    masks = [3, 2, 1, 0, 3, 2, 1, 0]
    assert [draft["text"].count(MASK_TEXT) for draft in drafts[:8]] == masks
    assert [draft["token_ids"].count(MASK) for draft in drafts[:8]] == masks
    assert [draft["token_offset"] for draft in drafts] == [0] * 4 + [4] * 4 + [8] * 3
    for at, frame in enumerate(frames):
        if frame in drafts:
            shown = text_of(frames[:at]) + frame["text"].replace(MASK_TEXT, ".")
            assert re.match(shown.rstrip("."), COPY)


@pytest.mark.parametrize("route", ROUTES)
def test_both_stream_modes_agree(pool, route):
    body, events = body_for(route, COPY, model="slow", stream=True), []
    pool.gate.allow(0)
    denoise = body | {"stream_mode": "denoise"}
    with pool.gateway.http.stream("POST", f"/v1/{route}", json=denoise) as response:
        pool.gate.allow(1)
        for line in response.iter_lines():
            events += payloads([line])
            if events and events[-1] != "[DONE]":
                pool.gate.allow(events[-1]["nfe"] + 1)
    pool.gate.allow()
    shown, final = screens(events), events[-2]
    assert [text.count(MASK_TEXT) for text in shown[:8]] == [3, 2, 1, 0, 3, 2, 1, 0]
    assert (final["event"], final["finish_reason"], final["model"]) == ("final", "stop", "slow")
    assert (len(final["token_ids"]), final["nfe"]) == (11, events[-3]["nfe"])
    chunks = stream(pool.gateway, route, body | {"stream_mode": "block_append"})
    assert shown[-1] == final["text"] == appended(chunks) == COPY


def test_a_stop_is_seen_between_passes(pool, wire):
    frames = begin(pool, wire, id="stopped") + passes(pool, wire, 1, 6)
    assert pool.gateway.http.post("/v1/generations/stopped/stop").is_success
    pool.gate.allow()
    frames += wire.until("done")
    assert (text_of(frames), frames[-1]["finish_reason"]) == (COPY[:4], "user_stopped")
    assert frames[-1]["nfe"] in (6, 7)
    pool.wait_until_idle()


@pytest.mark.parametrize("max_nfe", [1, 5, 6, 7])
def test_max_nfe_ends_at_the_first_hole(pool, wire, max_nfe):
    frames = begin(pool, wire, max_nfe=max_nfe) + passes(pool, wire, 1, max_nfe)
    last = frames[-1]
    frames += wire.until("done")
    assert (frames[-1]["finish_reason"], frames[-1]["nfe"]) == ("max_nfe", max_nfe)
    assert text_of(frames) == COPY[: last["token_offset"] + last["token_ids"].index(MASK)]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"max_repetition_run": 3}, "abccc", "repetition"),
        ({"max_repetition_run": 5}, "abccccdefg", "eos_token"),
        ({"stop": "cde"}, "abccc", "stop_sequence"),
        ({"max_tokens": 6}, "abcccc", "max_length"),
        ({"ignore_eos": True, "max_tokens": 12}, "abccccdefg", "max_length"),
    ],
)
def test_endings(wire, options, text, reason):
    frames = wire.generate(model="copier", prompt="abccccdefg", **options)
    assert (text_of(frames), frames[-1]["finish_reason"]) == (text, reason)


def test_attach_replays_final_tokens_then_gets_live_drafts(pool, wire):
    first = begin(pool, wire, id="shared") + passes(pool, wire, 1, 5)
    with pool.gateway.wire() as second:
        second.send("attach", id="shared")
        replay = second.until("token", 4)
        assert [frame["type"] for frame in replay[:3]] == ["attached", "accepted", "started"]
        (draft,) = passes(pool, second, 6, 6)
        assert (draft["nfe"], draft["token_offset"]) == (6, 4)
        pool.gate.allow()
        replay += second.until("done")
    first += wire.until("done")
    assert [f for f in replay if "seq" in f] == [f for f in first if "seq" in f]


def test_a_killed_worker_changes_nothing_final(pool, wire):
    options = {"model": "moving", "prompt": "ab", "temperature": 3, "seed": 5}
    options |= {"max_tokens": 16, "ignore_eos": True}
    doomed = pool.add_worker(served_name="moving", threshold=2)
    expected = wire.generate(**options)
    frames = begin(pool, wire, **options) + passes(pool, wire, 1, 7)
    assert len(ids_of(frames)) == 5  # and two passes of the next block, which are lost
    doomed.kill()
    pool.gate.allow()
    pool.add_worker(served_name="moving", threshold=2)
    frames += wire.until("done")
    assert (ids_of(frames), seqs_of(frames)) == (ids_of(expected), seqs_of(expected))
    assert frames[-1]["nfe"] == expected[-1]["nfe"] == 16


def test_refusals_are_400s(pool):
    for options, name in [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"stream_mode": "denoise", "logprobs": True}, "logprobs"),
        ({"stream_mode": "sharpen"}, "stream_mode"),
        ({"max_nfe": 0}, "max_nfe"),
    ]:
        body = {"model": "copier", "messages": ask(COPY), "stream": True} | options
        response = pool.gateway.http.post("/v1/chat/completions", json=body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_the_python_clients_give_drafts(pool):
    def step(update, reply):
        if isinstance(update, Draft):
            assert reply.draft is update
            pool.gate.allow(update.nfe + 1)
            return reply.text + update.text
        return None

    async def asynchronously():
        async with AsyncClient(pool.gateway.url).generate(COPY, model="slow", drafts=True) as reply:
            pool.gate.allow(1)
            return [step(update, reply) async for update in reply.updates()]

    pool.gate.allow(0)
    with pool.gateway.client().generate(COPY, model="slow", drafts=True) as reply:
        pool.gate.allow(1)
        shown = [step(update, reply) for update in reply.updates()]
    assert (reply.text, reply.token_ids[-1], reply.draft) == (COPY, EOS, None)
    assert shown[0].count(MASK_TEXT) == 3
    assert list(filter(None, shown))[-1] == COPY
    pool.gate.allow(0)
    assert asyncio.run(asynchronously()) == shown


def test_chat_redraws_the_draft_in_place(pool):
    pool.gate.allow(0)
    wait_for(lambda: not pool.redis.client.pubsub_channels("*events:*"))
    ours, theirs = pty.openpty()
    command = [*TOKENWIRE, "chat", "--url", pool.gateway.url, "--model", "slow"]
    output = b""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=theirs, env=environment()) as chat:
        os.close(theirs)
        chat.stdin.write(COPY.encode() + b"\n")
        chat.stdin.close()
        wait_for(lambda: pool.redis.client.pubsub_channels("*events:*"))
        pool.gate.allow(1)
        with suppress(OSError):  # Linux ends a terminal's output with an error
            while more := os.read(ours, 4096):
                output += more
                pool.gate.allow(output.count(b"\x1b[2m") + 1)
    os.close(ours)
    draft = r"\x1b\[J\x1b\[2m(.*?)\x1b\[0m\x1b\[(\d+)G"
    drafts = re.findall(draft, output.decode())
    assert [text.count("░") for text, _ in drafts[:4]] == [3, 2, 1, 0]
    assert [column for _, column in drafts[:5]] == ["1", "1", "1", "1", "5"]
    assert re.sub(draft + r"|\x1b\[J", "", output.decode()).strip() == COPY


@pytest.mark.parametrize("route", ROUTES)
def test_denoise_on_a_left_to_right_model(system, route):
    text = "0123456789" * 7
    body = body_for(route, system.script(*text).prompt, stream_mode="denoise", max_tokens=512)
    events = stream(system.gateway, route, body)
    assert screens(events) == [text[:end] for end in range(1, 72)]
    assert (events[-2]["text"], events[-2]["nfe"]) == (text, 71)
    assert max(len(event["token_ids"]) for event in events[:-2]) == 16  # they don't grow


@pytest.mark.parametrize(
    ("options", "text"), [({"max_nfe": 2}, "ab"), ({"max_repetition_run": 3}, "abbb")]
)
def test_the_limits_hold_for_a_left_to_right_model(system, options, text):
    body = {"prompt": system.script(*"abbbbbc").prompt, "stream_mode": "denoise"} | options
    final = stream(system.gateway, "completions", body)[-2]
    assert (final["text"], final["finish_reason"]) == (text, "length")
