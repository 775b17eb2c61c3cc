"""The CUDA kernels under Triton's interpreter and its compiler, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import TRITON

ROOT = Path(__file__).parents[3]
H100_SHARED_BYTES = 227 * 1024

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
        f"{unsplit}[7-1-40-40-0.0-True-triton]",
        TRITON_INTERPRET="1",
    )
    assert "skipped" not in report


def test_the_split_kernels_compile_for_an_h100_once_for_all_step_sizes():
    report = run(
        "tests.support.compile_for_h100", "8", "2", "64", "4096", "132", TRITON_INTERPRET="0"
    )
    names, shared = zip(*map(str.split, report.splitlines()), strict=True)
    assert names == ("_attend", "_merge")
    assert max(map(int, shared)) <= H100_SHARED_BYTES
