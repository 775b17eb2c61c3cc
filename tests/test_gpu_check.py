"""`make gpu-check`, rehearsed on a CPU, and that it can fail."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check import in_process, run, serving
from benchmarks.gpu_check.plan import Plan
from tests.support import pretended_gpu
from tokenwire_workers.backends.graphs import Graphed

pytestmark = pytest.mark.process

TEST_FILE = """
import logging
import pytest

def test_passes():
    pass

def test_is_skipped():
    pytest.skip("no Triton")

def test_falls_back():
    logging.getLogger("tokenwire_workers.backends.choice").warning("running without CUDA graphs")
"""


def check(*arguments, **variables):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)]
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | variables}
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture
def plan(tmp_path):
    return Plan.rehearsal(tmp_path, tmp_path)


def test_the_rehearsal_passes_every_stage(tmp_path):
    done = check("--cpu", "--results", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["passed"], report["rehearsal"]) == (True, True)
    assert list(report["stages"]) == ["tests", "logits", "memory", "speed", "system"]
    assert report["stages"]["tests"]["results"]["passed"] > 0


def test_without_a_gpu_it_says_so(tmp_path):
    done = check("--results", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert done.stderr.startswith("gpu-check needs a GPU")


def test_a_stage_that_fails_is_on_record_before_the_next_runs(plan):
    def read(plan):
        return json.loads((plan.results / "report.json").read_text())

    assert not run.run_stages(plan, {"first": lambda plan: 1 / 0, "second": read}, machine={})
    so_far = read(plan)["stages"]["second"]["results"]
    assert so_far["stages"]["first"]["error"] == "ZeroDivisionError: division by zero"
    assert (so_far["passed"], read(plan)["passed"]) == (False, False)


def test_a_test_that_is_skipped_or_falls_back_fails_it(plan):
    (file := plan.scratch / "test_it.py").write_text(TEST_FILE)
    with pytest.raises(AssertionError, match=r"2 tests .*: 'skipped', .*: 'fell back to a slow"):
        plan.apart("run_tests", str(file))


def test_a_fall_back_fails_it(plan, monkeypatch):
    monkeypatch.setitem(pretended_gpu.STAND_INS, "rotary.rotate", lambda *_: 1 / 0)
    with pytest.raises(AssertionError, match=r"fell back .* without fused layers"):
        in_process.fill_cache(plan)


def test_a_worker_that_falls_back_fails_it(plan, monkeypatch):
    monkeypatch.setattr(Plan, "settings", plan.settings | {"cuda_graphs": False})
    with pytest.raises(AssertionError, match=r"it runs on batched$"):
        serving.time_streams(plan)


def test_logits_that_go_wrong_after_the_start_fail_it(plan, monkeypatch):
    def replay(backend, bucket, layout, replay=Graphed._replay):
        is_late = layout.positions.max() > 90 and backend.__dict__.get("forward")  # once watched
        return replay(backend, bucket, layout) + (0.01 if is_late else 0)

    monkeypatch.setattr(Graphed, "_replay", replay)
    with pytest.raises(AssertionError, match=r"logits in torch.float32 are off by 0\.01"):
        in_process.compare_logits(plan, "qwen3")
