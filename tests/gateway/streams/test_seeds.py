"""The seed of a request that names none."""

import os

from tests.support.wire import ids_of


def replies(gateway):
    request = {"prompt": "Hi", "temperature": 1, "max_tokens": 40, "ignore_eos": True}
    with gateway.wire() as wire:
        return {tuple(ids_of(wire.generate(**request))) for _ in range(3)}


def test_each_gets_a_new_one(system, monkeypatch):
    folders = os.environ["PYTHONPATH"].split(os.pathsep)
    plain = [folder for folder in folders if not folder.endswith("startup")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(plain))
    gateway = system.add_gateway()
    assert len(replies(gateway)) == 3
    gateway.kill()


def test_the_other_tests_gateways_always_give_the_same(system):
    assert len(replies(system.gateway) | replies(system.other_gateway)) == 1
