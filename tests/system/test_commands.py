"""The commands, run as a user would."""

import json
import signal
import subprocess

import httpx
import psutil
import pytest

from tests.support.cluster import TOKENWIRE, Process, environment, wait_for
from tests.support.ports import free_port
from tokenwire import Client
from tokenwire.listening import listen


def tokenwire(*arguments, input="", **settings):
    command = [*TOKENWIRE, *map(str, arguments)]
    return subprocess.run(
        command, input=input, env=environment(**settings), capture_output=True, text=True
    )


def assert_one_line(result, text):
    assert result.returncode != 0
    assert len(result.stderr.strip().splitlines()) == 1, result.stderr
    assert text in result.stderr


def test_generate_writes_plain_text_to_a_pipe(system):
    prompt = system.script("Hello", " world").prompt
    for result in (
        tokenwire("generate", prompt, "--url", system.gateway.url),
        tokenwire("generate", "-", "--raw", input=prompt, url=system.gateway.url),
    ):
        assert (result.stdout, result.stderr, result.returncode) == ("Hello world\n", "", 0)


def test_ctrl_c_stops_the_generation(system, tmp_path):
    script = system.script("a", endless=True)
    command = [*TOKENWIRE, "generate", script.prompt, "--url", system.gateway.url]
    process = Process(command, tmp_path / "out")
    process.wait_until(lambda: "aaa" in process.output)
    process.signal(signal.SIGINT)
    assert process.wait() == 130
    system.wait_until_idle()
    # The next step runs while one is published, and a stop drops its token.
    assert process.output in ("a" * script.computed + "\n", "a" * (script.computed - 1) + "\n")


def test_chat_sends_its_history(system):
    first, second = system.script("red"), system.script(" blue")
    lines = f"{first.prompt}\nagain\n{second.prompt}\n"
    assert tokenwire("chat", input=lines, url=system.gateway.url).stdout == "red\nred\n blue\n"


@pytest.mark.parametrize("command", ["gateway", "up"])
@pytest.mark.process
def test_a_port_in_use(command):
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        assert_one_line(
            tokenwire(command, "--port", port, temporary=True), f"port {port} is in use"
        )


@pytest.mark.parametrize("command", ["gateway", "worker", "up"])
@pytest.mark.process
def test_an_unreachable_redis(command):
    place = f"127.0.0.1:{free_port()}"
    result = tokenwire(command, "--redis-url", f"redis://:hunter2@{place}", port=free_port())
    assert_one_line(result, f"can't use Redis at {place}")
    assert "hunter2" not in result.stderr


def test_a_wrong_model(system, tmp_path):
    result = tokenwire("up", "--temporary", "--model", tmp_path / "missing", port=free_port())
    assert_one_line(result, "missing: no such folder")
    result = tokenwire("worker", "--model", tmp_path, redis_url=system.redis.url)
    assert_one_line(result, "the folder has no config.json")


def test_wrong_values_and_refusals(system):
    assert_one_line(tokenwire("gateway", "--port", 99999), "--port: Input should be less than")
    assert_one_line(tokenwire("worker", max_batch="many"), "TOKENWIRE_MAX_BATCH: ")
    nowhere = f"127.0.0.1:{free_port()}"
    assert_one_line(tokenwire("generate", "Hi", url=nowhere), "can't reach a gateway")
    refused = tokenwire("generate", "Hi", "--model", "gpt-9", url=system.gateway.url)
    assert_one_line(refused, "'gpt-9' is not served")


@pytest.mark.process
def test_up_serves_restarts_its_children_and_leaves_nothing_behind(tmp_path, model_folder):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    (scratch := tmp_path / "scratch").mkdir()
    command = [*TOKENWIRE, "up", "--model", model_folder(), "--port", str(port), "--device", "cpu"]
    up = Process(
        command, tmp_path / "up.log", environment(temporary=True) | {"TMPDIR": str(scratch)}
    )
    try:
        up.wait_until(lambda: f"chat --url {url}" in up.output)
        request = {"prompt": "Hello", "seed": 1, "max_tokens": 9}
        before = list(Client(url).generate(**request))
        first = psutil.Process(up.pid).children()
        assert len(first) == 3
        for child in first:
            child.kill()
        wait_for(lambda: up.output.count("restarting it") == 3)
        up.wait_until(lambda: httpx.get(f"{url}/ready").is_success)
        assert list(Client(url).generate(**request)) == before
        second = psutil.Process(up.pid).children()
        up.signal(signal.SIGINT)
        assert up.wait() == 0
    finally:
        up.kill()
    assert not any(child.is_running() for child in second)
    assert not list(scratch.glob("tokenwire-*"))
    assert "Traceback" not in up.output


def test_bench_counts_every_token_and_reports_failures(system):
    common = ["bench", "--url", system.gateway.url, "--max-tokens", 20, "--requests", 6]
    closed = json.loads(tokenwire(*common, "--streams", 1, "--streams", 3, "--json").stdout)
    assert [(run["streams"], run["tokens"]) for run in closed["runs"]] == [(1, 120), (3, 120)]
    assert (
        0 < closed["runs"][0]["first_token_ms"]["p50"] <= closed["runs"][0]["first_token_ms"]["p99"]
    )
    table = tokenwire(*common, "--rate", 50, "--chat").stdout
    assert table.splitlines()[-1].split()[:3] == ["50.0", "6", "0"]
    assert_one_line(tokenwire(*common, "--prompt-tokens", 3000), "context_length_exceeded")
    assert_one_line(tokenwire(*common, "--rate", 1, "--streams", 1), "--streams or --rate")
