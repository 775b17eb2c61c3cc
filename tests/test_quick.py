"""Which tests `--quick` runs."""

import os
import subprocess
import sys

import pytest

TESTS = """
import subprocess
import pytest

@pytest.fixture(scope="session")
def server():
    subprocess.run(["touch", "started"])

@pytest.fixture
def client(server):
    pass

def test_table():
    pass

@pytest.mark.parametrize("again", [0, 1])
def test_through_a_fixture(client, again):
    assert False

@pytest.mark.process
def test_marked():
    assert False

@pytest.mark.needs("nginx")
def test_of_a_program():
    assert False

def test_unmarked():
    subprocess.run(["touch", "started"])
"""


@pytest.mark.process
def test_a_process_is_never_started_and_an_unmarked_attempt_fails(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    plugins = ["-p", "tests.support.tools", "-p", "tests.support.quick"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", *plugins, "--quick"]
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "1 failed, 1 passed, 4 left out" in run.stdout, run.stdout + run.stderr
    assert "mark it with @pytest.mark.process" in run.stdout
    assert not (tmp_path / "started").exists()
