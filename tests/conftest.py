import gc
import os
import random
import signal
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.cluster import Cluster

pytest_plugins = ["tests.support.tools", "tests.support.quick"]


def pytest_runtest_setup(item):
    random.seed(0)
    if torch := sys.modules.get("torch"):  # it takes seconds to import, and many tests need none
        torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    """Files that need a tool or a real model are long. Begun last, they would run alone."""
    long = {item.path for item in items if item.get_closest_marker("needs")}
    items.sort(key=lambda item: item.path not in long)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all the libraries


def pytest_configure(config):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")
    os.environ["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent / "support/startup")
    Cluster.fork_path = os.environ["PYTHONPATH"]
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny random model of an architecture."""
    from tests.support.models import save_model

    return cache(
        lambda kind="llama", **more: save_model(tmp_path_factory.mktemp(kind), kind, **more)
    )


@pytest.fixture(scope="session")
def copier(tmp_path_factory):
    from tests.support.diffusion import train_copier, trained

    return trained(train_copier, tmp_path_factory.mktemp("copier"))


@pytest.fixture(scope="session")
def counter(tmp_path_factory):
    from tests.support.diffusion import train_counter, trained

    return trained(train_counter, tmp_path_factory.mktemp("counter"))


@pytest.fixture
def cluster(tmp_path, model_folder):
    """A Redis of the test's own, to which it adds gateways and workers."""
    with Cluster(tmp_path, model_folder()) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _standing_system(tmp_path_factory, model_folder):
    with Cluster(tmp_path_factory.mktemp("system"), model_folder()) as cluster:
        cluster.gateway, cluster.other_gateway = cluster.add_gateway(), cluster.add_gateway()
        cluster.worker = cluster.add_worker()
        yield cluster


@pytest.fixture
def system(_standing_system):
    """Two gateways and a worker, shared by the tests that break none of them."""
    yield _standing_system
    _standing_system.clear()
    for gateway in (_standing_system.gateway, _standing_system.other_gateway):
        assert "Traceback" not in gateway.output


@pytest.fixture
def wire(system):
    with system.gateway.wire() as wire:
        yield wire
