"""`up` with a file of models, and with the data that it keeps."""

import signal
import stat

import psutil
import pytest

from tests.support.cluster import TOKENWIRE, Process, environment, wait_for
from tests.support.commands import tokenwire
from tests.support.ports import free_port
from tokenwire import Client
from tokenwire.cli.private_redis import default_data_dir
from tokenwire.client.http import send


@pytest.mark.process
def test_usage_and_background_replies_outlive_up(tmp_path, model_folder):
    port, home = free_port(), tmp_path / 'a "data" földer'
    url, folder = f"http://127.0.0.1:{port}", home / "tokenwire" / str(port)
    table = f'[chat]\nmodel = "{model_folder()}"\naliases = ["gpt-*"]\n'
    (tmp_path / "pool.toml").write_text(table)
    command = [*TOKENWIRE, "up", "--config", "pool.toml", "--port", str(port), "--device", "cpu"]
    command += ["--processes", "2"]
    up = Process(command, tmp_path / "up.log", environment() | {"XDG_DATA_HOME": str(home)})
    client = Client(url)
    request = {"prompt": "Hello", "model": "gpt-4o", "seed": 1, "ignore_eos": True}

    def wait_for_start(number):
        up.wait_until(lambda: up.output.count("Ctrl-C stops") == number)

    def is_on_disk(text):
        return any(text in file.read_bytes() for file in folder.rglob("*") if file.is_file())

    try:
        wait_for_start(1)
        assert f"{folder}, which is new" in up.output
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        second = tokenwire("up", "--data-dir", folder, "--port", free_port())
        assert second.code == 2 and "is in use by another `tokenwire up`" in second.err
        client.delete(client.start("a secret"))
        assert is_on_disk(b"a secret")

        ids = [client.start(**request, max_tokens=20, background=True)]
        wait_for(lambda: client.read(ids[0])["state"] == "done", interval=0.1)
        children = psutil.Process(up.pid).children()
        next(child for child in children if "tokenwire_workers" in child.cmdline()).suspend()
        ids.append(client.start(**request, max_tokens=20, background=True))
        assert client.read(ids[-1])["state"] != "done"
        up.kill()
        up.start()
        wait_for_start(2)
        assert not [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE]
        assert f"{folder}, with what an earlier run left" in up.output
        assert not is_on_disk(b"a secret")
        wait_for(lambda: all(client.read(id)["state"] == "done" for id in ids), interval=0.1)
        assert len({client.read(id)["text"] for id in ids}) == 1
        (row,) = send(url, None, "GET", "/v1/usage")["data"]
        assert (row["model"], row["requests"]) == ("chat", 3) and row["completion_tokens"] >= 40

        client.delete(client.start("another secret"))
        up.signal(signal.SIGINT)
        assert up.wait() == 0
        assert is_on_disk(ids[0].encode()) and not is_on_disk(b"another secret")
    finally:
        up.kill()
    assert "Traceback" not in up.output


def test_each_port_has_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", "")
    monkeypatch.setattr("sys.platform", "linux")
    assert default_data_dir(8001) == tmp_path / ".local/share/tokenwire/8001"


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    assert "can't keep data in" in tokenwire("up", "--data-dir", tmp_path / "file").err
    assert "can't go with --temporary" in tokenwire("up", "--data-dir", tmp_path, "--temporary").err
