"""A long prompt's scores go in pieces, and have a limit."""

import json

import pytest

from tests.workers.engine.test_loop import EOS, VOCABULARY
from tokenwire import TokenwireError
from tokenwire.bus.formats import untyped_frame
from tokenwire.bus.messages import Claim
from tokenwire.protocol import encode
from tokenwire.request import Request
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.text.stream import TextStream

TOP = tuple((token, -1.2345678901234567) for token in range(3, 23))


def scored(length, top=20, log=()):
    request = Request(prompt="a", echo=True, top_logprobs=top, max_tokens=0)
    claim = Claim(":id", "fence", len(log), request, None, list(log), 0)
    generation = Generation(claim, [50] * length, TextStream(VOCABULARY), [EOS], 10**6)
    generation.start("weights")
    return generation


def score_the_rest(generation, at_once):
    while not generation.finished:
        rest = range(generation.scored_tokens + 1, len(generation.prompt_ids))
        generation.add_prompt_scores(
            [SampledToken(50, -at, TOP) for at in rest[:at_once]], rest.start - 1
        )
    return generation.take_update()["events"]


@pytest.mark.parametrize("length", [1, 2, 400])
def test_a_short_prompts_scores_are_one_event(length):
    _, event = map(json.loads, score_the_rest(scored(length), 128))
    assert (event["offset"], event["more"], len(event["scores"])) == (0, False, length)


def test_a_long_prompts_scores_are_the_same_small_pieces_whoever_goes_on():
    log = score_the_rest(scored(600), 128)
    assert max(map(len, log)) < 17 * 2**10
    pieces, logprobs = list(map(json.loads, log[1:])), []
    for piece in pieces:
        assert (piece["offset"], piece["more"]) == (len(logprobs), piece is not pieces[-1])
        logprobs += [score["logprob"] for score in piece["scores"]]
    assert logprobs == [None, *range(-1, -600, -1)]
    for kept in (1, 2, len(log) - 1, len(log)):
        assert log[:kept] + score_the_rest(scored(600, log=log[:kept]), 7) == log


def test_scores_that_are_given_again_from_the_start_are_sent_once():
    log = score_the_rest(scored(600), 128)
    resumed = scored(600, log=log[:3])
    resumed.add_prompt_scores([SampledToken(50, -at, TOP) for at in range(1, 600)])
    assert resumed.take_update()["events"] == log[3:]


def test_the_one_event_of_an_earlier_release_is_whole_and_is_not_parsed():
    old = '{"type":"prompt_scores","id":"id","seq":2,"scores":[ too long to parse'
    generation = scored(80_000, log=[encode("started", id="id", seq=1), untyped_frame(old, "")])
    assert (generation.needs_prompt_scores, generation.finish_reason) == (False, "max_length")


def test_too_many_scores_are_refused_but_never_with_five_alternatives():
    with pytest.raises(TokenwireError, match="at most 1000000 logprobs, got 1680000") as refusal:
        scored(80_000)
    assert (refusal.value.code, refusal.value.param) == ("invalid_request", "echo")
    assert scored(30_000).needs_prompt_scores and scored(262_144, top=5).needs_prompt_scores
