"""What a key's costly requests may keep waiting while they are prepared."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support.cluster import wait_for
from tests.support.http import ask
from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire_workers.service import generations
from tokenwire_workers.service.preparation import PreparationThreads

LARGE = {"messages": ask("a"), "chat_template_kwargs": {"notes": "a" * 100_000}}


def claim_of(key, id="id", **fields):
    return Claim(keys.address(key, id), id, 0, Request(**fields), None, [], 0)


@pytest.fixture
def held():
    """A way to prepare that doesn't end before the test does."""
    begun, released = [], threading.Event()
    yield SimpleNamespace(begun=begun, prepare=lambda claim: begun.append(claim) or released.wait())
    released.set()


@pytest.mark.parametrize(
    ("fields", "at_once"),
    [(LARGE, 1), ({"messages": ask("a") * 4096}, 1), ({"prompt": "a", "regex": "b"}, 2)],
    ids=["options", "messages", "grammar"],
)
def test_a_batch_of_costly_requests_takes_few_threads_and_delays_nobody_else(held, fields, at_once):
    threads, hog = PreparationThreads(), claim_of("hog:user", **fields)
    for _ in range(16):
        threads.submit(held.prepare, hog)
    for claim in (claim_of("other", **fields), claim_of("hog", prompt="a")):
        assert threads.submit(lambda claim: claim, claim).result(timeout=30) is claim
    assert wait_for(lambda: len(held.begun) >= at_once) and len(held.begun) == at_once


def test_one_that_waits_to_be_prepared_hears_of_its_stop_and_of_a_drain(held, monkeypatch):
    monkeypatch.setattr(generations, "_POLL_INTERVAL", 0.01)
    monkeypatch.setattr(
        generations, "prepare_with_pinned_options", lambda model, claim: held.prepare(claim)
    )
    stopped = {"stopped"}

    def append(updates):
        (update,) = updates
        outcome = "stop_requested" if update["fence"] in stopped else "running"
        return ["queued" if update.get("release") else outcome]

    bus = Mock(append=append, place=lambda *_: ([], False))
    bus.claim = lambda address, *_: claim_of("hog", address, **LARGE)
    info = Mock(slots_by_job={"generate": 2}, draining=False)
    worker = generations.GenerationAttempts(info, Mock(), bus, Mock(), Mock(outage_timeout=1))
    with ThreadPoolExecutor(2) as tasks:
        first = tasks.submit(worker.run, "generate", "first")
        wait_for(lambda: held.begun)
        assert worker.run("generate", "stopped") == {"outcome": "stop_requested"}
        waiting = tasks.submit(worker.run, "generate", "waiting")
        wait_for(lambda: len(worker.claims["generate"]) == 2)
        info.draining = True
        assert waiting.result(timeout=30) == {"outcome": "queued"}
        stopped.add("first")
        assert first.result(timeout=30) == {"outcome": "stop_requested"}
    assert len(held.begun) == 1
