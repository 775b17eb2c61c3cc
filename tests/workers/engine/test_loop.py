import json

import pytest

from tests.support.models import EOS, byte_tokenizer
from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.engine.loop import Engine
from tokenwire_workers.engine.offline import offline_engine
from tokenwire_workers.text.stream import TextStream
from tokenwire_workers.text.vocabulary import Vocabulary

VOCABULARY = Vocabulary(byte_tokenizer(), [EOS])


def generation(name, max_tokens, strikes=0):
    request = Request(prompt="a", max_tokens=max_tokens)
    claim = Claim(keys.address("", name), "fence", 0, request, None, [], strikes)
    return Generation(claim, [VOCABULARY.neutral_id], TextStream(VOCABULARY), [EOS], 100)


class Repeater:
    """A decoder that always says "a", and raises on a batch that holds the generation `x`."""

    def __init__(self):
        self.batches, self.forgotten = [], []

    def step(self, generations):
        self.in_step = generations
        self.batches.append("".join(each.id for each in generations))
        if "x" in self.batches[-1]:
            raise RuntimeError("a scripted failure")
        for each in generations:
            each.add(SampledToken(VOCABULARY.neutral_id))

    def forget(self, generation):
        self.forgotten.append(generation.id)


def until_finished(updates):
    return [update.get("finish", "running") for update in updates]


def run(*generations, publish=until_finished):
    decoder = Repeater()
    engine = Engine(decoder, publish)
    outcomes = [engine.submit(each) for each in generations]
    engine.run_until_idle()
    return decoder, [outcome.result(0) for outcome in outcomes]


def test_generations_share_steps_and_each_leaves_when_it_ends():
    short, long = generation("a", 1), generation("b", 3)
    decoder, outcomes = run(short, long)
    assert (decoder.batches, decoder.forgotten) == (["ab", "b", "b"], ["a", "b"])
    assert outcomes == [short.finish_reason, long.finish_reason] == ["max_length"] * 2


def test_nothing_is_computed_after_a_stop():
    decoder, outcomes = run(generation("a", 9), publish=lambda updates: ["stopped"])
    assert (decoder.batches, decoder.forgotten, outcomes) == (["a"], ["a"], ["stopped"])


def test_suspects_run_alone_and_only_the_cause_fails():
    decoder, outcomes = run(generation("a", 2), generation("x", 2), generation("b", 2))
    assert decoder.batches == ["axb", "a", "x", "b", "ab"]
    assert outcomes == ["max_length", "error", "max_length"]


def test_a_reply_whose_held_text_raises_fails_alone():
    broken = generation("a", 9)
    broken.text.tail = lambda final: {"text": "\ud800"}  # which no JSON can hold
    assert run(broken, generation("b", 2))[1] == ["error", "max_length"]


def test_one_that_has_cost_workers_runs_alone_until_its_next_token():
    decoder, _ = run(generation("a", 1), generation("b", 2, strikes=2))
    assert decoder.batches == ["b", "ab"]


def test_a_model_that_is_no_longer_sound_ends_the_engine():
    engine = offline_engine(Repeater(), lambda update: None)
    engine.submit(generation("x", 1))
    with pytest.raises(RuntimeError, match="a scripted failure"):
        engine.run_until_idle()


def test_a_release_hands_back_what_is_published_so_far():
    decoder, published = Repeater(), []

    def publish(updates):
        published.extend(updates)
        engine.release([updates[0]["fence"]])
        return ["queued" if update.get("release") else "running" for update in updates]

    engine = Engine(decoder, publish)
    engine.start()
    assert engine.submit(generation("a", 9)).result(60) == "queued"
    assert engine.is_healthy(60)
    assert decoder.batches == ["a", "a"]
    assert [(update["after"], update["tokens"]) for update in published] == [(0, 1), (1, 1)]
    assert json.loads(published[0]["events"][0])["text"] == "a"
