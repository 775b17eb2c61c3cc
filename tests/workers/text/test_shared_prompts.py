"""The choices of a call share their prompt's ids, and keys share nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.families import pipeline_for
from tests.support.http import ask
from tests.support.models import byte_tokenizer
from tokenwire import TokenwireError
from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire_workers.text.prompting import cache, control_tokens
from tokenwire_workers.text.prompting.encoder import NeedsLargerContext
from tokenwire_workers.text.prompting.renderer import Renderer

TOKENIZER = byte_tokenizer()


@pytest.fixture
def pipeline():
    return pipeline_for(TOKENIZER, context=1000)


@pytest.fixture
def renderings(monkeypatch):
    calls, render = [], Renderer.render
    monkeypatch.setattr(Renderer, "render", lambda *given: calls.append(1) or render(*given))
    return calls


def ids_of(pipeline, key="a", largest=0, **fields):
    address, request = keys.address(key, "id"), Request(**fields)
    claim = Claim(address, "fence", 0, request, None, [], 0, largest_context=largest)
    return pipeline.prepare(claim).prompt_ids


def test_choices_that_come_at_once_or_in_waves_are_rendered_once(pipeline, renderings):
    def choice(seed):
        return ids_of(pipeline, messages=ask("word " * 100), seed=seed)

    with ThreadPoolExecutor(25) as threads:
        prompts = list(threads.map(choice, range(100)))
    assert len(renderings) == len(set(map(id, prompts))) == 1
    assert ids_of(pipeline, "b", messages=ask("word " * 100)) == prompts[0]
    assert len(renderings) == 2


def test_a_refusal_is_shared_too(pipeline, renderings):
    for seed in range(3):
        with pytest.raises(TokenwireError, match="no room") as refusal:
            ids_of(pipeline, messages=ask("a" * 1000), seed=seed)
        assert refusal.value.param == "messages"
    assert len(renderings) == 1


@pytest.mark.parametrize(
    ("limit", "value"), [("_MOST_TOKENS", 250), ("_MOST_PROMPTS", 2), ("_SECONDS", 1e-9)]
)
def test_old_prompts_are_dropped(renderings, monkeypatch, limit, value):
    monkeypatch.setattr(cache, limit, value)
    pipeline = pipeline_for(TOKENIZER, context=1000)
    for letter in "abca":
        ids_of(pipeline, messages=ask(letter * 100))
    assert len(renderings) == 4


@pytest.mark.parametrize(
    ("length", "options", "needed"),
    [
        (999, {}, None),
        (1000, {}, 1001),
        (5000, {}, 4000),
        (900, {"max_tokens": 100}, None),
        (900, {"max_tokens": 101}, 1001),
        (900, {"max_tokens": 3101}, None),  # no worker has room for that
        (1000, {"max_tokens": 0, "echo": True}, None),
        (900, {"truncation": "auto"}, 1025),
    ],
)
def test_what_fits_only_a_larger_worker_is_left_to_it(pipeline, length, options, needed):
    prompt = [40] * length
    if needed:
        with pytest.raises(NeedsLargerContext) as need:
            ids_of(pipeline, largest=4000, prompt=prompt, **options)
        assert need.value.context == needed
    else:
        assert ids_of(pipeline, largest=4000, prompt=prompt, **options) == prompt


def test_a_count_is_never_left_to_a_larger_worker(pipeline):
    request = Request(messages=ask("a" * 5000))
    assert pipeline.count(Claim(":id", "", 0, request, None, [], 0, largest_context=4000)) > 5000


@pytest.mark.parametrize("piece", [1, 3, 7, 16])
def test_a_text_is_escaped_alike_in_pieces(monkeypatch, piece):
    escaper = control_tokens.Escaper(["<|end|>", "<s>", "[user]"])
    text = "a<|end|><<s> <|en     x[user] <|e" + " " * 30 + "[user<|end|> <|en  "
    whole = escaper.escape(text)
    monkeypatch.setattr(control_tokens, "_PIECE", piece)
    assert escaper.escape(text) == whole
    assert whole.count(control_tokens.BREAK) == 5
