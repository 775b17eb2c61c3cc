"""Speculation saves forward passes, and changes nothing else."""

import pytest

from tests.support import local
from tests.support.models import save_model
from tests.support.tools import fetched
from tests.workers.backends.test_backends import LONGROPE
from tokenwire.settings import DEFAULT_MODEL
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.engine.loop import Engine
from tokenwire_workers.kernels.cpu.kv_pages import page_bytes

LONG = {"prompt": list(range(3, 40)), "max_tokens": 150, "ignore_eos": True, "seed": 1}
# With few tokens to choose from, a reply often repeats itself and often strays.
RAMBLING = LONG | {"logit_bias": {"50": 16, "51": 13, "52": 12}, "temperature": 1}
MONOTONE = LONG | {"logit_bias": {"50": 100}, "temperature": 0}
ROW = {"type": "object", "properties": {"is_it_a_long_name": {"type": "boolean"}}}
ROW |= {"required": ["is_it_a_long_name"], "additionalProperties": False}
CASES = {
    "greedy": RAMBLING | {"temperature": 0},
    "sampled": RAMBLING | {"top_p": 0.95, "top_k": 20},
    "penalties": RAMBLING
    | {"frequency_penalty": 0.05, "presence_penalty": 1, "repetition_penalty": 1.05},
    "schema": LONG
    | {"temperature": 1, "json_schema": {"items": ROW, "type": "array", "minItems": 4}},
    "echo": RAMBLING | {"echo": True},
}


@pytest.fixture(scope="module", params=["off", "int8"])
def models(request, model_folder):
    return [
        local.load(model_folder(), speculation=each, quantize=request.param, max_batch=32)
        for each in ("auto", "off")
    ]


def said(result):
    events = [{k: v for k, v in event.items() if k != "id"} for event in result.events]
    return events, result.finish, result.text


def count_passes(model, monkeypatch):
    passes, forward = [], model.decoder._backend.forward
    monkeypatch.setattr(
        model.decoder._backend, "forward", lambda chunks: passes.append(chunks) or forward(chunks)
    )
    return passes


@pytest.mark.parametrize("case", CASES)
def test_replies_and_logprobs_are_bit_identical(models, case):
    request = CASES[case] | {"logprobs": True, "top_logprobs": 3}
    requests = [request | {"seed": seed} for seed in range(3)]
    on, off = models
    accepted = on.decoder.proposals_accepted
    expected = [said(result) for result in local.run(off, *requests)]
    assert [said(result) for result in local.run(on, *requests)] == expected
    assert said(local.run(on, requests[0])[0]) == expected[0]
    assert on.decoder.proposals_run > on.decoder.proposals_accepted > accepted + 10
    assert off.decoder.proposals_run == on.decoder.page_use[0] == 0


def test_what_a_grammar_forces_is_proposed_though_the_context_lacks_it(models, monkeypatch):
    text = "Quick zephyrs blow, vexing daft Jim"
    passes = count_passes(models[0], monkeypatch)
    (result,) = local.run(models[0], LONG | {"json_schema": {"const": text}})
    assert result.text == f'"{text}"'
    assert len(passes) < len(result.ids) / 3


def test_a_small_batch_has_memory_ready_for_the_logits_of_proposals(model_folder):
    backend = local.load(model_folder(), max_batch=1).decoder._backend
    rows = backend.rules.proposal_rows
    first, second = (backend.forward([Chunk(0, [5] * rows, 0, [0], rows)]) for _ in range(2))
    assert first.data_ptr() == second.data_ptr()


def test_a_wrong_proposal_never_reaches_the_prefix_cache(models):
    on, off = models
    first = RAMBLING | {"prompt": list(range(100, 137))}
    (reply,) = local.run(on, first)
    follow_up = RAMBLING | {"prompt": first["prompt"] + reply.ids, "logprobs": True}
    (cached,), (fresh,) = local.run(on, follow_up), local.run(off, follow_up)
    assert (cached.record["cached_tokens"], fresh.record["cached_tokens"]) == (5 * PAGE, 0)
    assert said(cached) == said(fresh)


def test_proposals_take_only_pages_that_are_free(model_folder):
    eight_pages = 8 * 2 * page_bytes(kv_heads=2, head_dim=12) / 2**20
    requests = [RAMBLING | {"seed": seed, "max_tokens": 300, "logprobs": True} for seed in range(3)]
    on, off = (
        local.load(model_folder(), speculation=each, cache_mb=eight_pages)
        for each in ("auto", "off")
    )
    results = local.run(on, *requests)
    assert list(map(said, results)) == list(map(said, local.run(off, *requests)))
    assert [len(result.ids) for result in results] == [8 * PAGE - 37] * 3
    assert on.decoder.proposals_accepted and on.decoder.page_use[0] == 0


@pytest.mark.parametrize(
    ("limit", "finish", "count"),
    [
        ({"max_tokens": 21}, "max_length", 21),
        ({"max_repetition_run": 23}, "repetition", 23),
        ({"stop": "P" * 25}, "stop_sequence", 25),
    ],
)
def test_nothing_follows_a_finish(models, monkeypatch, limit, finish, count):
    passes = count_passes(models[0], monkeypatch)
    (result,) = local.run(models[0], MONOTONE | limit)
    assert (result.finish, len(result.ids)) == (finish, count)
    assert len(passes) < count / 2


@pytest.mark.parametrize("stop_at", range(30, 34))
def test_a_stop_is_heard_between_the_tokens_of_one_pass(models, stop_at):
    model, counts = models[0], []

    def publish(updates):
        counts.append(updates[0]["tokens"])
        return ["user_stopped" if len(counts) == stop_at else "running"]

    engine, accepted = (
        Engine(model.decoder, publish, overlap=True),
        model.decoder.proposals_accepted,
    )
    outcome = engine.submit(local.prepare(model, **MONOTONE))
    engine.run_until_idle()
    assert (outcome.result(), counts) == ("user_stopped", [1] * stop_at)
    assert model.decoder.proposals_accepted > accepted + stop_at / 2


def test_one_that_is_set_aside_loses_its_proposals_and_nothing_else(models):
    on, off = models
    request = RAMBLING | {"logprobs": True}
    generation, other = local.prepare(on, **request), local.prepare(on, **MONOTONE)
    accepted = on.decoder.proposals_accepted
    while on.decoder.proposals_accepted == accepted:
        on.decoder.step([generation])
    local.finish(on, other)
    assert said(local.finish(on, generation)[0]) == said(local.run(off, request)[0])


def test_a_full_batch_gets_no_proposals(models):
    before = models[0].decoder.proposals_run
    local.run(models[0], *[MONOTONE | {"prompt": [5], "max_tokens": 30}] * 16)
    assert models[0].decoder.proposals_run == before


@pytest.mark.parametrize(
    ("architecture", "options", "backend"),
    [
        ("gemma2", {}, "batched"),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 44}, "batched"),
        ("mamba", {}, "plain"),
    ],
)
def test_other_back_ends(tmp_path, architecture, options, backend):
    folder = save_model(tmp_path, architecture, **options)
    request = MONOTONE | {"prompt": [50] * 30, "max_tokens": 30, "logprobs": True}
    on, off = (local.load(folder, speculation=each) for each in ("auto", "off"))
    (found,), (expected,) = local.run(on, request), local.run(off, request)
    assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert (on.decoder.name, on.decoder.proposals_accepted > 0) == (backend, backend != "plain")


def test_a_real_model_that_quotes_needs_few_passes(monkeypatch):
    model = local.load(fetched(DEFAULT_MODEL))
    text = "The ferry leaves at seven, unless the fog is thick, and then the baker rows across."
    passes = count_passes(model, monkeypatch)
    prompt = f"{text}\nOnce more: {text}\nOnce more:"
    (result,) = local.run(model, {"prompt": prompt, "temperature": 0, "stop": "\n"})
    assert result.text.strip() == text
    assert len(passes) < len(result.ids) / 3
