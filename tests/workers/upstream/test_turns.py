"""What one reply may add in a step, and what its grammar may cost the others."""

import asyncio
import itertools
import json
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from tests.support.families import pipeline_for
from tests.support.models import byte_tokenizer
from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.engine.loop import Engine
from tokenwire_workers.text.constraints.constraint import Constraint
from tokenwire_workers.upstream import continuation
from tokenwire_workers.upstream.decoder import UpstreamDecoder
from tokenwire_workers.upstream.server import Output, UpstreamCall
from tokenwire_workers.upstream.vllm import Vllm

TOKENIZER = byte_tokenizer()
(A,) = TOKENIZER.encode("a", add_special_tokens=False)
CONTEXT = 100_000
SLOW = "[a-z ]*[aeiou][a-z ]{40}~"


@pytest.fixture(scope="module")
def reply():
    eos_ids = [TOKENIZER.eos_token_id]
    pipeline = pipeline_for(TOKENIZER, CONTEXT, eos_ids)

    def reply(key="hog", **fields):
        claim = Claim(
            keys.address(key, "id"), key, 0, Request(**{"prompt": "hi"} | fields), None, [], 0
        )
        prompt_ids, text, constraint = pipeline.prepare(claim)
        return Generation(claim, prompt_ids, text, eos_ids, CONTEXT, constraint)

    return reply


@pytest.fixture
def decoder():
    """Its server answers each call at once, with all its tokens together."""

    def start(call, tell):
        tell(Output([SampledToken(min(call.allowed, default=A))] * call.max_tokens))
        tell(None)
        return Future()

    server = SimpleNamespace(name="instant", stream=lambda call: call)
    link = SimpleNamespace(server=server, available=True, start=start)
    return UpstreamDecoder(link, {"temperature": 1, "top_p": 1, "top_k": 0})


@pytest.mark.parametrize(
    "fields",
    [{"regex": "(hello world ){3000}"}, {"json_schema": {"const": "b" * 5000}}, {"regex": "[ab]*"}, {}],
    ids=["forced by a regex", "forced by a schema", "drawn and checked", "drawn"],
)  # fmt: skip
def test_a_stop_holds_within_four_tokens(reply, decoder, fields):
    logged = []

    def publish(updates):
        is_stopped = sum(logged) >= 50
        logged.append(updates[0]["tokens"])
        return ["stop_requested" if is_stopped else "running"]

    engine = Engine(decoder, publish, is_sound=lambda: False, overlap=True)
    outcome = engine.submit(reply(**fields))
    engine.run_until_idle()
    assert outcome.result() == "stop_requested"
    assert max(logged) <= 4


@pytest.mark.parametrize("by_mask", [False, True])
def test_forced_drawn_and_repaired_tokens_make_the_whole_reply(
    reply, decoder, monkeypatch, by_mask
):
    monkeypatch.setattr(continuation, "_SLOW_SECONDS", -1 if by_mask else 60)
    generation = reply(regex="(hello ){20}[ab]{9}[xy]{3}( world){20}")
    while not generation.finished:
        decoder.step([generation])
    text = TOKENIZER.decode(generation.token_ids, skip_special_tokens=True)
    assert (text, generation.finish_reason) == (
        "hello " * 20 + "a" * 9 + "xxx" + " world" * 20,
        "eos_token",
    )


def test_a_prompts_scores_come_whole_and_a_few_in_each_step(reply, decoder):
    prompt = [A] * 1000
    rows = [None, *({str(A): {"logprob": -place}} for place in range(1, 1000))]

    async def answer(path, body, read):
        return read({"choices": [{"prompt_logprobs": rows}]})

    async def pieces():
        call = UpstreamCall(token_ids=prompt, max_tokens=0, sampling={}, seed=0, top_logprobs=0)
        return [each async for each in Vllm(SimpleNamespace(json=answer), "m").score_prompt(call)]

    decoder._client.server.score_prompt = lambda call: asyncio.run(pieces())
    decoder._client.start = lambda outputs, tell: [*map(tell, outputs)] and Future()
    generation = reply(prompt=prompt, echo=True, logprobs=True, max_tokens=0)
    while not generation.finished:
        before = generation.scored_tokens
        decoder.step([generation])
        assert generation.scored_tokens - before <= 128
    events = map(json.loads, generation.take_update()["events"])
    scores = [score["logprob"] for event in events for score in event["scores"]]
    assert scores == [None, *range(-1, -1000, -1)]


def test_time_without_a_core_cuts_no_step_short(reply, decoder, monkeypatch):
    clock = itertools.count()  # a second passes between any two looks at it
    monkeypatch.setattr("tokenwire_workers.upstream.decoder.monotonic", lambda: next(clock))
    replies = [reply(max_tokens=30) for _ in range(3)]
    decoder.step(replies)
    decoder.step(replies)
    assert [len(each.token_ids) for each in replies] == [4, 4, 4]


@pytest.mark.timeout(60)
def test_masks_that_take_any_time_delay_only_their_own_replies(reply, decoder, monkeypatch):
    monkeypatch.setattr(continuation, "_SLOW_SECONDS", -1)
    slow = [reply(regex=SLOW, max_tokens=30) for _ in range(16)]
    others = [reply("other", max_tokens=30), reply("other", regex="[ab]*", max_tokens=30)]
    held, released, banned = (
        {each._constraint for each in slow},
        threading.Event(),
        Constraint.banned,
    )

    def slowly(constraint):
        if constraint in held:
            released.wait(20)
        return banned(constraint)

    def run(awaited):
        while not all(each.finished for each in awaited):
            decoder.step([each for each in slow + others if not each.finished])

    monkeypatch.setattr(Constraint, "banned", slowly)
    run(others)
    assert [len(each.token_ids) for each in slow + others] == [0] * 16 + [30, 30]
    released.set()
    run(slow)
    assert [each.token_ids for each in slow] == [[A] * 30] * 16
