"""Large inputs and events take the gateway's loop in bounded pieces."""

import asyncio
import hashlib
import json

import pytest

from tests.support.http import TOOLS, ask, numbered
from tokenwire.protocol import Generate, encode
from tokenwire_gateway.streams.digest import digest_of
from tokenwire_gateway.streams.events import parsed
from tokenwire_gateway.web.bodies import json_response

SCORE = {"token_id": 1, "bytes": [93, 44], "logprob": -1.5}


def run_counting_rounds(work):
    """The result, and how often another task ran meanwhile."""

    async def scenario():
        task, rounds = asyncio.ensure_future(work), -1
        while not task.done():
            await asyncio.sleep(0)
            rounds += 1
        return task.result(), rounds

    return asyncio.run(scenario())


async def collect(frames):
    return [event async for event in parsed(frames)]


@pytest.mark.parametrize("count", [1, 64, 65, 8000])
def test_prompt_scores_are_parsed_a_few_at_a_time(count):
    scores = [SCORE | {"token_id": id, "top_logprobs": [SCORE] * 20} for id in range(count)]
    frames = [encode("prompt_scores", id="a", seq=2, scores=scores), encode("done", id="a", seq=3)]
    (*pieces, done), rounds = run_counting_rounds(collect(frames))
    assert [score for piece in pieces for score in piece["scores"]] == scores
    assert max(len(piece["scores"]) for piece in pieces) <= 64
    assert {(piece["type"], piece["seq"]) for piece in pieces} == {("prompt_scores", 2)}
    assert done == {"type": "done", "id": "a", "seq": 3}
    assert rounds >= count // 1000


@pytest.mark.parametrize(
    ("fields", "least_rounds"),
    [
        ({"prompt": "é\n", "id": "a", "subject": "ann", "stop": [], "seed": 1}, 0),
        ({"messages": ask("Hi") * 600, "tools": TOOLS, "logit_bias": {"2": 1, "1": 2}}, 0),
        ({"prompt": list(range(10**6))}, 8),
    ],
)
def test_a_digest_is_made_in_pieces_and_is_the_one_that_records_hold(fields, least_rounds):
    request = Generate(**fields)
    digest, rounds = run_counting_rounds(digest_of([request]))
    as_sent = json.dumps(request.model_dump(exclude_unset=True, exclude={"id"}), sort_keys=True)
    assert digest == hashlib.sha256(as_sent.encode()).hexdigest()
    assert rounds >= least_rounds


def test_an_answer_is_encoded_choice_by_choice():
    body = {"id": "é", "none": [], "choices": [{"scores": [SCORE] * 4000}] * 128, "usage": {}}
    response, rounds = run_counting_rounds(json_response(body))
    assert (json.loads(response.body), rounds >= 8) == (body, True)


def test_long_prompt_scores_are_whole_on_every_route(system, wire):
    request = {"prompt": "Hi, ]" * 60, "echo": True, "max_tokens": 0}
    frames = wire.generate(**request, top_logprobs=20)
    relayed = system.gateway.http.get(f"/v1/generations/{frames[0]['id']}/events")
    assert [event for _, event in numbered(relayed.text.split("\n"))] == frames
    scores = [s["logprob"] for frame in frames for s in frame.get("scores", ())]
    whole = system.gateway.http.post("/v1/completions", json=request | {"logprobs": 20}).json()
    assert whole["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(scores)
    assert len(scores) == 301


def test_scores_that_come_in_pieces_are_whole_on_every_route(system, wire):
    request = {"prompt": "Hi, ]" * 120, "echo": True, "max_tokens": 1}
    frames = wire.generate(**request, top_logprobs=20)
    assert [frame["type"] for frame in frames[-4:-1]] == ["prompt_scores"] * 2 + ["token"]
    relayed = system.gateway.http.get(f"/v1/generations/{frames[0]['id']}/events")
    assert [event for _, event in numbered(relayed.text.split("\n"))] == frames
    scores = [s["logprob"] for frame in frames for s in frame.get("scores", ())]
    whole = system.gateway.http.post("/v1/completions", json=request | {"logprobs": 20}).json()
    assert whole["choices"][0]["logprobs"]["token_logprobs"][:-1] == pytest.approx(scores)
    assert len(scores) == 601
