"""Programs in Node, which may import the packages of tests/npm."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache

import httpx
import pytest

from tests.support.cluster import Process, environment
from tests.support.tools import NPM, need

PACKAGES = NPM / "node_modules"
REACT_EXAMPLE = NPM.parents[1] / "examples/react"

needs_packages = pytest.mark.needs("node", "npm packages")


@cache
def node_with_sockets():
    """The command for a Node that has a WebSocket class, which takes a flag before 22."""
    need("node")
    lacks_it = subprocess.run(["node", "-e", "WebSocket"], capture_output=True).returncode
    return ["node", "--experimental-websocket", "--no-warnings"] if lacks_it else ["node"]


def start_node(folder, source, **given):
    """Starts an ES module that has `assert`, and whose constants are `given`."""
    link = folder / "node_modules"
    if not link.is_symlink():
        link.symlink_to(PACKAGES)
    constants = f"const {{ {', '.join(given)} }} = {json.dumps(given)};"
    prelude = f'import assert from "node:assert/strict";\n{constants}\n'
    (folder / "main.mjs").write_text(prelude + source)
    return Process(["node", "main.mjs"], folder / "node.log")


def run_node(folder, source, **given):
    """What such a module printed. It must end by itself, with no failure."""
    program = start_node(folder, source, **given)
    try:
        assert program.wait(120) == 0, program.output
    finally:
        program.kill()
    return program.output


@contextmanager
def react_example(folder, url, key, port):
    """Serves a copy of examples/react, and gives its origin."""
    app = folder / "app"
    shutil.copytree(REACT_EXAMPLE, app, ignore=shutil.ignore_patterns("node_modules"))
    (app / "node_modules").symlink_to(PACKAGES)
    env = environment(url=url, api_key=key) | {"PORT": str(port)}
    server = Process(["node", "server.mjs"], app / "server.log", env)
    origin = f"http://127.0.0.1:{port}"
    try:
        server.wait_until(lambda: httpx.get(origin, trust_env=False))
        yield origin
    finally:
        server.kill()
