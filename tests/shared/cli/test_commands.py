import os
import subprocess
import sys

import pytest

from tokenwire.cli.flags import FLAGS
from tokenwire.settings import FlowerSettings, GatewaySettings, UpSettings, WorkerSettings


def run(*arguments, typed=""):
    return subprocess.run(
        [sys.executable, "-m", "tokenwire", *arguments],
        env=os.environ | {"TOKENWIRE_MAX_BATCH": "many"},
        input=typed,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_every_flag_is_a_setting_of_its_commands():
    roles = {
        "up": UpSettings,
        "gateway": GatewaySettings,
        "worker": WorkerSettings,
        "flower": FlowerSettings,
    }
    for flag in FLAGS:
        for command in flag.commands:
            assert flag.name in roles[command].model_fields


@pytest.mark.process
def test_a_bad_worker_variable_stops_a_worker():
    result = run("worker")
    assert result.returncode == 2
    assert "TOKENWIRE_MAX_BATCH" in result.stderr


@pytest.mark.parametrize("command", [["status"], ["chat", "--max-tokens", "2"]])
def test_a_bad_worker_variable_does_not_stop_a_client(system, command):
    result = run(*command, "--url", system.gateway.url, typed=system.script("Hi").prompt + "\n")
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip()
