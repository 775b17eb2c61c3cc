"""The CUDA kernels under Triton's interpreter and its compiler, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import TRITON

ROOT = Path(__file__).parents[3]
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most that a block may have

pytestmark = pytest.mark.needs("triton")


def run(*arguments, **variables):
    path = os.pathsep.join([str(TRITON), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        env=os.environ | {"PYTHONPATH": path} | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_kernels_are_right_under_the_interpreter():
    unsplit = "tests/workers/kernels/test_attention.py::test_attention_over_scattered_pages"
    report = run(
        *("pytest", "-q", "-m", "not gpu", "tests/workers/kernels/test_split_context.py"),
        "tests/workers/kernels/test_fused_layers.py",
        *("tests/workers/kernels/test_scan.py", "-k", "not numba"),
        f"{unsplit}[7-1-40-40-0.0-True-triton]",
        TRITON_INTERPRET="1",
    )
    assert "skipped" not in report


# The widest heads are compiled for the target with the least shared memory.
@pytest.mark.parametrize(
    ("capability", "shape"), [(80, "sinks"), (89, "gemma4-global"), (90, "llama")]
)
def test_the_kernels_compile_once_for_all_step_sizes(capability, shape):
    report = run("tests.support.compile_kernels", str(capability), shape, TRITON_INTERPRET="0")
    names, shared, tensor_cores = zip(*map(str.split, report.splitlines()), strict=True)
    # Attention split and unsplit, rotation with and without a norm, and both kinds of scan.
    assert names == ("_attend", "_attend", "_merge", "_rotate", "_rotate", "_scan", "_scan")
    assert tensor_cores[:2] == ("True", "True")
    assert max(map(int, shared)) <= SHARED_BYTES[capability]
