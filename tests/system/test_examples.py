"""The examples, run as a reader would. tests/browser has those that need a browser."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import environment
from tests.support.http import payloads
from tests.support.installs import as_its_reader

EXAMPLES = Path(__file__).parents[2] / "examples"
KEY = "k" * 32
REPLY = "Paris is in France."


@pytest.fixture(scope="module")
def locked_gateway(_standing_system):
    gateway = _standing_system.add_gateway(api_keys=f"shop:{KEY}")
    yield gateway
    gateway.kill()


@pytest.fixture
def run(system, locked_gateway):
    def run(*command):
        result = subprocess.run(
            command,
            input=f'Where is "Paris" \\ $HOME? {system.script(REPLY).prompt}\n',
            env=environment(url=locked_gateway.url, api_key=KEY),
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize(
    ("example", "ending"),
    [
        ("python_client.py", "[eos_token]\nReplayed 20 tokens"),
        ("raw_websocket.py", "[eos_token]"),
        ("openai_sdk.py", "[stop]"),
    ],
)
def test_in_python(run, example, ending):
    assert run(*as_its_reader(example)).startswith(f"Ask: {REPLY}\n{ending}")


@pytest.mark.parametrize("heading", ["OpenAI's SDK", "Anthropic's SDK", "Our clients"])
def test_the_manuals_snippets_stream_and_stop(system, locked_gateway, capsys, heading):
    section = (EXAMPLES.parent / "docs/clients.md").read_text().split(f"## {heading}\n")[1]
    source = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    source = source.replace("http://127.0.0.1:8000", locked_gateway.url)
    source = re.sub("Hello|Once upon a time", system.script("a", endless=True).prompt, source)
    exec(source.replace(": 200", ": 2000"), {"key": KEY, "model": "tiny", "unique": heading})
    assert set(capsys.readouterr().out) == {"a"}
    (latest,) = locked_gateway.client(api_key=KEY).generations(limit=1)
    assert latest["finish_reason"] == "user_stopped"


@pytest.mark.process
def test_the_back_end_says_that_it_needs_a_key():
    command = as_its_reader("browser/server.py")
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith("Set TOKENWIRE_API_KEY")


@pytest.mark.process
def test_a_package_that_only_the_tests_have_is_hidden_from_an_example():
    *command, _ = as_its_reader("python_client.py")
    result = subprocess.run([*command, EXAMPLES / "openai_sdk.py"], capture_output=True, text=True)
    assert "ModuleNotFoundError: import of openai halted" in result.stderr


def test_every_example_has_its_line():
    readme = (EXAMPLES / "README.md").read_text()
    names = {each.name for each in EXAMPLES.glob("[a-z]*")}
    assert {name for name in names if f"examples/{name}" not in readme} == set()


@pytest.mark.needs("curl")
def test_with_curl(run):
    models, events = run("sh", EXAMPLES / "curl.sh").split("Ask: ")
    *chunks, end = payloads(events.splitlines())
    assert '"tiny"' in models
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == REPLY
    assert end == "[DONE]"
