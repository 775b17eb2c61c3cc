"""What some tests need besides Python. Without it they are skipped, and the run says so at its end.

Mark a test `@pytest.mark.needs("nginx", "curl")`, or call `need("nginx")` in a fixture.
"""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from tokenwire.settings import DEFAULT_MODEL

NEEDS_PROGRAM = "tests.needs_program"  # an audit event, for quick.py
NPM = Path(__file__).parents[1] / "npm"
TRITON = Path(sys.prefix, "triton")
CACHE = Path(os.environ.get("XDGCACHE_HOME") or Path.home() / ".cache")
TEMPLATES = Path(os.environ.get("LLAMA_CPP_TEMPLATES") or CACHE / "tokenwire/llama-cpp-templates")


@dataclass(frozen=True)
class Tool:
    name: str
    how: str
    least: str = ""
    version_flag: str = "--version"
    # For what is not a program of that name.
    is_there: Callable[[], object] | None = None
    in_ci: bool = True
    is_process: bool = True  # a test that uses it starts one


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


def _has_gpu():
    import torch

    return torch.cuda.is_available()


def _model(name):
    def fetch():
        import httpx
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        try:
            return all(
                try_to_load_from_cache(name, file) or hf_hub_download(name, file)
                for file in ("config.json", "tokenizer.json", "model.safetensors")
            )
        except (OSError, httpx.HTTPError):
            return False

    return Tool(
        name, "let this machine reach the Hugging Face hub", is_there=fetch, is_process=False
    )


_APT, _CONDA = "apt install", "conda install -c conda-forge"
_TABLE = [
    Tool("git", f"{_APT} git"),
    Tool("curl", f"{_APT} curl"),
    Tool("openssl", f"{_APT} openssl"),
    Tool("redis-server", f"{_APT} redis-server", "7"),
    Tool("redis-cli", f"{_APT} redis-tools", "7"),
    Tool("nginx", f"{_APT} nginx-light", "1.19.5", "-v"),
    Tool("promtool", f"{_APT} prometheus"),
    Tool("chromium", f"{_APT} chromium", is_there=chromium),
    Tool("node", f"{_CONDA} nodejs=22", "20.10"),
    Tool("npm", f"{_CONDA} nodejs=22"),
    Tool("docker-compose", f"{_CONDA} docker-compose", "2.24.4", "version"),
    Tool("helm", f"{_CONDA} kubernetes-helm", "3", "version"),
    Tool("kube-apiserver", f"{_CONDA} kubernetes-server", "1.29"),
    Tool("etcd", f"{_CONDA} etcd", "3.4"),
    Tool("llama-server", f"{_CONDA} llama.cpp"),
    Tool(
        "npm packages",
        "npm install, in tests/npm",
        is_there=(NPM / "node_modules/.package-lock.json").exists,  # which npm writes last
    ),
    Tool(
        "chat templates",
        "set LLAMA_CPP_TEMPLATES to llama.cpp's models/templates",
        is_there=TEMPLATES.is_dir,
        is_process=False,
    ),
    Tool("triton", "make test installs it, on Linux", is_there=TRITON.exists),
    _model(DEFAULT_MODEL),
    _model("HuggingFaceTB/SmolLM2-360M-Instruct"),
    _model("HuggingFaceTB/SmolVLM-256M-Instruct"),
    _model("distilbert/distilgpt2"),
    Tool(
        "vllm",
        "set VLLM_PYTHON to a Python that has it (docs/upstream.md)",
        is_there=lambda: os.environ.get("VLLM_PYTHON"),
        in_ci=False,
    ),
    Tool(
        "a GPU",
        "run on a machine with a CUDA device",
        is_there=_has_gpu,
        in_ci=False,
        is_process=False,
    ),
]
TOOLS = {tool.name: tool for tool in _TABLE}


def _numbers(text):
    version = re.search(r"\d+(\.\d+)*", text)
    return [int(number) for number in version[0].split(".")] if version else []


@cache
def lack(tool):
    """Why this machine's `tool` won't do, or None."""
    wanted = f"{tool.name} {tool.least} or newer" if tool.least else tool.name
    if not (tool.is_there() if tool.is_there else shutil.which(tool.name)):
        return f"needs {wanted}: {tool.how}"
    if tool.least:
        said = subprocess.run([tool.name, tool.version_flag], capture_output=True, text=True)
        if said.returncode:
            return f"needs {wanted}, not one that fails to run: {tool.how}"
        found = _numbers(said.stdout + said.stderr)  # some builds say only "dev"
        if found and found < _numbers(tool.least):
            return f"needs {wanted}, not {'.'.join(map(str, found))}: {tool.how}"
    return None


def need(*names):
    for tool in (TOOLS[name] for name in names):
        if tool.is_process:
            sys.audit(NEEDS_PROGRAM, tool.name)
        if reason := lack(tool):
            if tool.in_ci and os.environ.get("REQUIRE_TOOLS"):
                pytest.fail(f"REQUIRE_TOOLS is set, and this test {reason}", pytrace=False)
            pytest.skip(reason)


def fetched(model):
    """The name of a model on the hub, once it is on this machine."""
    need(model)
    return model


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*tools): skipped without these, of support/tools.py")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        need(*mark.args)
    if item.get_closest_marker("gpu"):
        need("a GPU")


def pytest_terminal_summary(terminalreporter):
    """Goes by the reports, since under xdist the tests ran in other processes."""
    skips = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skips)
    if reasons:
        terminalreporter.section("skipped, and how to run them", yellow=True)
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:4} {reason}")
