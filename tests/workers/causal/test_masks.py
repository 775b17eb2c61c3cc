"""A slow mask delays only its own reply, and changes nothing in it."""

import itertools
import json
import threading
import time

import pytest

from tests.support import local
from tests.support.cluster import wait_for
from tests.workers.causal.test_speculation import CASES, LONG, RAMBLING, said
from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire_workers.causal import decoder
from tokenwire_workers.engine.loop import Engine
from tokenwire_workers.kernels.cpu.kv_pages import page_bytes
from tokenwire_workers.text.constraints.constraint import Constraint

REGEX = LONG | {"regex": "[a-z]{500}", "max_tokens": 5}
SCHEMA = CASES["schema"] | {"logprobs": True, "max_tokens": 60}
_ids = itertools.count()


@pytest.fixture(scope="module")
def model(model_folder):
    return local.load(model_folder(), max_batch=32)


def prepare(model, key, request):
    address = keys.address(key, f"g{next(_ids)}")
    return model.prepare(Claim(address, address, 0, Request(**request), None, [], 0))


def hold_masks(generation, gate, entered):
    choices = generation._constraint.choices
    generation._constraint.choices = lambda: entered.append(1) or (gate.wait() and choices())


@pytest.mark.parametrize("known_to_be_slow", [False, True])
def test_other_keys_go_on_while_masks_hang(model, known_to_be_slow):
    gate, entered, stopped, steps = threading.Event(), [], set(), []
    hogs = [prepare(model, "hog", REGEX) for _ in range(16)]
    for hog in hogs:
        hog._constraint._mask_seconds = float(known_to_be_slow)
        hold_masks(hog, gate, entered)

    def publish(updates):
        return [
            "user_stopped" if each["address"] in stopped else each.get("finish", "running")
            for each in updates
        ]

    engine = Engine(model.decoder, publish)
    step = engine._step
    engine._step = lambda: steps.append(time.monotonic()) or step()
    outcomes = [engine.submit(hog) for hog in hogs]
    others = [engine.submit(prepare(model, "other", each)) for each in (SCHEMA, RAMBLING)]
    runner = threading.Thread(target=engine.run_until_idle)
    runner.start()
    try:
        assert [other.result(60) for other in others] == ["max_length"] * 2
        assert (len(entered), [hog.token_ids for hog in hogs]) == (1, [[]] * 16)
        idle = len(steps)
        wait_for(lambda: len(steps) > idle + 5)
        assert steps[idle + 5] - steps[idle] > 4 * decoder._IDLE_SECONDS  # it doesn't spin
        stopped.update(hog.claim.address for hog in hogs[:8])
        assert [outcome.result(60) for outcome in outcomes[:8]] == ["user_stopped"] * 8
    finally:
        gate.set()
        runner.join()
    assert [hog.token_ids for hog in hogs[8:]] == [local.run(model, REGEX)[0].ids] * 8
    assert len(entered) == 1 + 8 * 5  # none was computed for those that had stopped


@pytest.mark.parametrize("options", [{}, {"backend": "plain"}, {"pages": 8}])
def test_late_masks_leave_replies_bit_identical(model_folder, monkeypatch, options):
    settings = dict(options)
    if pages := settings.pop("pages", None):  # so few that those which sit out lose theirs
        settings["cache_mb"] = pages * 2 * page_bytes(kv_heads=2, head_dim=12) / 2**20
    model = local.load(model_folder(), **settings)
    requests = [SCHEMA, SCHEMA | {"seed": 2}, RAMBLING | {"regex": "[P-R]*", "max_tokens": 60}]
    expected = [said(local.run(model, request)[0]) for request in requests]
    choices, calls = Constraint.choices, itertools.count()

    def sometimes_late(self):
        time.sleep(0.015 * (next(calls) % 5 == 0))
        return choices(self)

    monkeypatch.setattr(Constraint, "choices", sometimes_late)
    assert [said(result) for result in local.run(model, *requests)] == expected
    assert model.decoder.page_use[0] == 0


def test_a_mask_that_panics_fails_only_its_reply(model):
    def panic():
        raise BaseException("as pyo3 raises it")

    broken, other = prepare(model, "hog", REGEX), prepare(model, "hog", REGEX)
    broken._constraint.choices = panic
    failed, served = local.finish(model, broken, other)
    assert (json.loads(failed.error)["code"], served.finish) == ("engine_error", "max_length")
