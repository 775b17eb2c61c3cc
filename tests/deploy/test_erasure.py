"""Deleted and expired prompts leave the disk, under compose and under `up`."""

import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import redis

from tests.support.cluster import Process, wait_for
from tokenwire.cli import private_redis

SCRIPT = Path(__file__).parents[2] / "deploy/rewrite-aof.sh"
CROWD = "for n = 1, 20000 do redis.call('SET', n, '', 'EX', '9999') end"


@pytest.fixture
def later(monkeypatch):
    """Moves the clock of `up` on by some minutes."""
    clock = SimpleNamespace(monotonic=lambda: 0, time=time.time)
    monkeypatch.setattr(private_redis, "time", clock)
    return lambda minutes: setattr(clock, "monotonic", lambda: 60 * minutes)


@pytest.mark.parametrize(
    "way", ["up", pytest.param("compose", marks=pytest.mark.needs("redis-cli"))]
)
@pytest.mark.process
def test_only_what_is_still_stored_stays_on_the_disk(tmp_path, way, later):
    def on_disk():
        files = [file for file in tmp_path.rglob("*") if file.is_file()]
        content = b"".join(file.read_bytes() for file in files)
        return {word for word in words if f"{word}!".encode() in content}

    words = {"kept", "deleted", "expired", "stranded"}
    command, url = private_redis.configure(tmp_path)
    client = redis.Redis.from_url(url, retry=None)
    with ExitStack() as cleanup:
        server = Process(command, tmp_path / "server.log")
        cleanup.callback(server.kill)
        server.wait_until(client.ping)
        client.eval(CROWD, 0)
        for word in words - {"stranded"}:
            client.set(word, f"{word}!", px=1 if word == "expired" else None)
        client.delete("deleted")
        (stranded := tmp_path / "temp-rewriteaof-7.aof").write_text("stranded!")
        os.utime(stranded, (time.time() - 1000,) * 2)
        wait_for(lambda: on_disk() == words)

        if way == "up":
            eraser = private_redis.Eraser(tmp_path, url)
            later(15)
            eraser.run_if_due()
        else:
            script = Process(["sh", SCRIPT, "-u", url.replace("//", "//default")], tmp_path / "log")
            cleanup.callback(script.wait)
            cleanup.callback(script.signal, signal.SIGTERM)

        def is_rewritten():
            info = client.info("persistence")
            return info["aof_rewrites"] and not info["aof_rewrite_in_progress"]

        wait_for(is_rewritten)
        wait_for(lambda: len(list(tmp_path.glob("appendonlydir/*.aof"))) == 1)
        assert on_disk() == {"kept"}


@pytest.mark.process
def test_up_says_so_and_tries_again_while_redis_is_down(tmp_path, later, capsys):
    eraser = private_redis.Eraser(tmp_path, private_redis.configure(tmp_path)[1])
    complaints = []
    for minutes in (14, 15, 15.5, 16):
        later(minutes)
        eraser.run_if_due()
        complaints.append("can't rewrite Redis's file" in capsys.readouterr().err)
    assert complaints == [False, True, False, True]
