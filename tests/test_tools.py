"""How a run treats a tool that is missing or too old."""

import os
import subprocess
import sys

import pytest

TESTS = """
import pytest

@pytest.mark.parametrize("tool", ["nginx", "node", "curl", "vllm"])
@pytest.mark.parametrize("again", [0, 1])
def test_it(tool, again):
    from tests.support.tools import need
    need(tool)

@pytest.mark.needs("nginx")
def test_marked():
    pass
"""


@pytest.mark.parametrize(
    ("required", "flags", "outcome"),
    [("", ["-n1"], "2 passed, 7 skipped"), ("1", [], "4 failed, 2 passed, 2 skipped, 1 error")],
)
@pytest.mark.process
def test_skips_are_named_and_in_ci_they_fail(tmp_path, required, flags, outcome):
    (tmp_path / "test_it.py").write_text(TESTS)
    for name in ("node", "curl"):
        (tmp_path / name).write_text("#!/bin/sh\necho v20.9.0\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {"PATH": str(tmp_path), "REQUIRE_TOOLS": required, "VLLM_PYTHON": ""}
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-p", "tests.support.tools", *flags]
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert outcome in run.stdout, run.stdout + run.stderr
    assert run.returncode == bool(required)
    assert "   2 needs vllm: set VLLM_PYTHON" in run.stdout
    if not required:
        assert "   3 needs nginx 1.19.5 or newer: apt install nginx-light" in run.stdout
        assert "   2 needs node 20.10 or newer, not 20.9.0: " in run.stdout
