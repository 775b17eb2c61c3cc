"""tokenwire.js as a package: installed by npm, checked by TypeScript, run by Node."""

import json
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

import tokenwire_gateway
from tests.support.node import PACKAGES, node_with_sockets
from tokenwire.protocol import Generate

PACKAGE = Path(tokenwire_gateway.__file__).with_name("static")
PROGRAM = """
import { Client, type GenerateRequest, type Generation } from "tokenwire";

const client = new Client({ url: URL_HERE });
const stream = await client.generate({ prompt: PROMPT_HERE, truncation: "auto" }).finished();
const read: Generation = await client.read(stream.id);
console.log(read.text);

const options: (keyof GenerateRequest)[] = OPTIONS_HERE;
// @ts-expect-error: the types are really there
const wrong: GenerateRequest = { prompt: "Hi", temperature: "hot" };
"""


def run(folder, *command):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@pytest.mark.needs("node", "npm", "npm packages")
@pytest.mark.parametrize("packed", [False, True], ids=["folder", "tarball"])
def test_npm_installs_it_with_types_for_every_option(system, tmp_path, packed):
    source = tmp_path / run(tmp_path, "npm", "pack", PACKAGE) if packed else PACKAGE
    (tmp_path / "package.json").write_text("{}")
    run(tmp_path, "npm", "install", "--offline", "--no-audit", source)
    options = list(Generate.model_fields)
    given = {"URL": system.gateway.url, "PROMPT": system.script("red").prompt, "OPTIONS": options}
    program = PROGRAM
    for name, value in given.items():
        program = program.replace(f"{name}_HERE", json.dumps(value))
    (tmp_path / "main.mts").write_text(program)
    run(tmp_path, PACKAGES / ".bin/tsc", "--strict", "--module", "nodenext", "main.mts")
    assert run(tmp_path, *node_with_sockets(), "main.mjs") == "red"


def test_its_version_is_the_projects():
    assert json.loads((PACKAGE / "package.json").read_text())["version"] == version("tokenwire")
