"""The product as installed outside the checkout."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.cluster import Process, environment
from tests.support.ports import free_port
from tests.support.tools import TOOLS, lack

ROOT = Path(__file__).parents[2]
PARTS = ["pyproject.toml", "README.md", ".gitignore", "shared", "gateway", "workers"]
ENV = {name: value for name, value in environment().items() if name != "PYTHONPATH"}
ENV["PATH"] += f":{Path(sys.executable).parent}"  # where the Makefile may have put Redis


def run(*command, check=True, cwd=None):
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=ENV)
    assert not check or result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for part in PARTS:
        (shutil.copytree if (ROOT / part).is_dir() else shutil.copy)(ROOT / part, folder / part)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=folder)
    wheel = next(folder.glob("dist/*.whl"))
    if not lack(TOOLS["git"]):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
            run("git", *step, cwd=folder)
    return {"wheel": wheel.as_uri(), "git": f"git+{folder.as_uri()}"}


def install(folder, requirement, borrow_libraries):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin/python",
        "install",
        "--no-compile",
    ]
    run(*pip, *["--no-deps"] * borrow_libraries, requirement)
    if borrow_libraries:
        # Spares a second torch. A folder named here has its own .pth files ignored, so the
        # checkout stays out of reach.
        (site,) = folder.glob("lib/*/site-packages")
        (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/tokenwire"


@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.needs("git"))])
def test_up_serves_a_reply(sources, kind, tmp_path, model_folder):
    program = install(tmp_path / "venv", sources[kind], borrow_libraries=True)
    where = "import tokenwire_workers as w; print(w.__file__)"
    assert str(tmp_path) in run(program.with_name("python"), "-c", where, cwd=tmp_path).stdout
    ask = "from tokenwire.cli.roles import install_line; print(install_line('all'))"
    *_, requirement = shlex.split(run(program.with_name("python"), "-c", ask, cwd=tmp_path).stdout)
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--dry-run",
        "--no-deps",
        "--no-build-isolation",
        requirement,
    )
    port = str(free_port())
    # Each install compiles the fused kernels anew, which is slow. Once is enough.
    env = ENV | ({"TOKENWIRE_BACKEND": "plain"} if kind == "git" else {})
    up = Process(
        [program, "up", "--temporary", "--model", model_folder(), "--port", port],
        tmp_path / "log",
        env,
    )
    try:
        up.wait_until(lambda: "is ready" in up.output)
        options = [
            "--url",
            f"127.0.0.1:{port}",
            "--max-tokens",
            "20",
            "--temperature",
            "0",
            "--raw",
        ]
        assert run(program, "generate", "Hello", *options, cwd=tmp_path).stdout.strip()
    finally:
        up.signal(signal.SIGINT)
        up.wait()


def test_with_no_extra_the_client_works_and_other_commands_name_their_install_line(
    sources, tmp_path, system
):
    program = install(tmp_path / "venv", f"tokenwire @ {sources['wheel']}", borrow_libraries=False)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    assert not any((site / heavy).exists() for heavy in ("torch", "celery", "redis"))
    prompt = system.script("red").prompt
    assert run(program, "generate", prompt, "--url", system.gateway.url).stdout == "red\n"
    for command, extra in (("up", "all"), ("gateway", "gateway"), ("worker", "worker")):
        line = f'pip install "tokenwire[{extra}] @ {sources["wheel"]}"'
        assert run(program, command, check=False).stderr.strip().endswith(line)


FALSE_PYTHON = """#!/bin/sh
case "$*" in
  *"pip show"*) exit 1 ;;
  *"pip config"*) echo "$PIP_CONFIG" ;;
  *) echo "$*"; case "$*" in "-m uv"*) exit "$UV_STATUS" ;; esac ;;
esac
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, pip's torch has no CUDA")
@pytest.mark.parametrize(
    ("pip_config", "uv_status", "build", "warns"),
    [
        ("", "0", "auto", False),
        ("", "0", "cpu", False),
        ("", "1", "auto", True),
        (":env:.find-links='x'", "0", None, False),
    ],
)
@pytest.mark.process
def test_make_picks_the_torch_for_the_machine(tmp_path, pip_config, uv_status, build, warns):
    if build == "cpu" and (shutil.which("nvidia-smi") or Path("/proc/driver/nvidia").exists()):
        pytest.skip("this machine has NVIDIA's driver")
    python = tmp_path / "bin/python"
    python.parent.mkdir()
    python.write_text(FALSE_PYTHON)
    python.chmod(0o755)
    if build == "auto":
        python.with_name("nvidia-smi").symlink_to(python)
    path = f"PATH={python.parent}:{os.environ['PATH']}"
    variables = [path, f"PIP_CONFIG={pip_config}", f"UV_STATUS={uv_status}"]
    result = run("env", *variables, "sh", ROOT / "scripts/get-torch.sh", tmp_path)
    assert re.findall(r"--torch-backend (\w+)", result.stdout) == ([build] if build else [])
    assert ("its default one" in result.stderr) == warns
