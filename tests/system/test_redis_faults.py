"""Nothing hangs and no process needs a restart, whatever Redis does."""

import shutil
import signal
import subprocess

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.cluster import Cluster, wait_for
from tests.support.ports import free_port
from tests.support.wire import seqs_of, text_of
from tokenwire import TokenwireError
from tokenwire.bus.tasks import celery_app

LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture(scope="module")
def _durable(tmp_path_factory, model_folder):
    options = ("--appendonly", "yes", "--appendfsync", "always")
    with Cluster(tmp_path_factory.mktemp("durable"), model_folder(), *options) as cluster:
        cluster.gateway, cluster.worker = cluster.add_gateway(), cluster.add_worker()
        yield cluster


@pytest.fixture
def durable(_durable):
    yield _durable
    _durable.open_gates()
    wait_for(lambda: _durable.gateway.http.get("/ready").is_success)
    with _durable.gateway.wire() as wire:
        assert text_of(wire.generate(prompt=_durable.script("red").prompt)) == "red"
    assert (_durable.worker.exit_code, _durable.gateway.exit_code) == (None, None)
    assert "Traceback" not in _durable.gateway.output


def begin(cluster, wire, count=10):
    script = cluster.script(LETTERS, gated=True)
    wire.send("generate", prompt=script.prompt)
    script.allow(count)
    return script, wire.until("token", count)


def assert_refuses_new_work(gateway, reason):
    response = gateway.http.post("/v1/completions", json={"prompt": "Hi"})
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert reason in response.text


@pytest.mark.parametrize("fault", ["restart", "freeze", "dropped connections"])
def test_a_stream_resumes_where_the_data_survived(durable, fault):
    redis = durable.redis
    with durable.gateway.wire() as wire:
        script, frames = begin(durable, wire)
        if fault == "dropped connections":
            for kind in ("pubsub", "normal"):
                redis.client.client_kill_filter(_type=kind)
            script.allow()
        else:
            redis.kill() if fault == "restart" else redis.signal(signal.SIGSTOP)
            script.allow()
            assert_refuses_new_work(durable.gateway, "Redis can't be reached")
            assert durable.gateway.http.get("/ready").status_code == 503
            assert durable.gateway.http.get("/health").status_code == 200
            redis.start() if fault == "restart" else redis.signal(signal.SIGCONT)
        frames += wire.until("done")
    assert (text_of(frames), seqs_of(frames)) == (LETTERS, list(range(30)))


def test_a_stream_ends_with_stream_lost_when_redis_comes_back_empty(durable):
    with durable.gateway.wire() as wire:
        script, frames = begin(durable, wire)
        durable.redis.kill()
        shutil.rmtree(durable.folder / "appendonlydir")
        durable.redis.start()
        script.allow()
        frames += wire.until("done")
    assert (text_of(frames), frames[-1]["error"]["code"]) == (LETTERS[:10], "stream_lost")


@pytest.mark.parametrize("worker_dies", [False, True])
def test_a_log_that_lost_its_tail_is_never_spliced(durable, worker_dies):
    away = durable.add_gateway()
    script = durable.script(LETTERS, gated=True)
    with durable.gateway.wire() as wire:
        stream = away.client().generate(script.prompt, background=True)
        wire.send("attach", id=stream.id)
        script.allow(5)
        frames = wire.until("token", 5)
        (file,) = (durable.folder / "appendonlydir").glob("*.incr.aof")
        size = file.stat().st_size
        script.allow(10)
        frames += wire.until("token", 5)
        assert "".join(next(stream).text for _ in range(10)) == LETTERS[:10]

        # Both viewers miss the loss, and come back to a log that has grown past their place.
        away.kill()
        durable.gateway.signal(signal.SIGSTOP)
        durable.redis.kill()
        with file.open("r+b") as tail:
            tail.truncate(size + 3)
        durable.redis.start()
        script.rewrite(LETTERS.upper())
        if worker_dies:
            durable.worker.kill()
            durable.worker.start()
        script.allow()
        sweeper = durable.add_gateway()
        wait_for(lambda: sweeper.generation(stream.id)["state"] == "done")
        assert sweeper.generation(stream.id)["text"] == "abcde" + LETTERS[5:].upper() * worker_dies
        durable.gateway.signal(signal.SIGCONT)
        away.start()
        frames += wire.until("done")
    assert (text_of(frames), frames[-1]["error"]["code"]) == (LETTERS[:10], "stream_lost")
    with pytest.raises(TokenwireError, match="stream_lost"):
        list(stream)
    assert stream.text == LETTERS[:10]
    away.kill()
    sweeper.kill()


def test_out_of_memory_refuses_new_work_and_lets_streams_stop_and_end(durable):
    with durable.gateway.wire() as wire:
        wire.send("generate", id="full", prompt=durable.script("a", endless=True).prompt)
        wire.until("token")
        durable.redis.client.config_set("maxmemory", 1)
        try:
            assert_refuses_new_work(durable.gateway, "out of memory")
            wire.until("token", 20)
            wire.send("stop", id="full")
            assert wire.until("done")[-1]["finish_reason"] == "user_stopped"
        finally:
            durable.redis.client.config_set("maxmemory", 0)


def test_when_redis_stays_away_streams_are_told_and_a_worker_can_still_leave(cluster):
    worker, gateway = (
        cluster.add_worker(outage_timeout=0.5),
        cluster.add_gateway(outage_timeout=0.5),
    )
    with gateway.wire() as wire:
        script, _ = begin(cluster, wire)
        cluster.redis.kill()
        script.allow()
        with pytest.raises(ConnectionClosed) as closed:
            wire.receive()
    assert closed.value.rcvd.code == 1013
    worker.signal(signal.SIGTERM)
    worker.wait()
    assert cluster.redis.password not in worker.output + gateway.output


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls_with_a_password(tmp_path, model_folder):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ["--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key]
    with Cluster(tmp_path, model_folder(), *tls, "--tls-auth-clients", "no") as cluster:
        untrusted = f"rediss://:{cluster.redis.password}@localhost:{port}/0"
        url = f"{untrusted}?ssl_ca_certs={certificate}"
        cluster.add_worker(redis_url=url)
        with cluster.add_gateway(redis_url=url).wire() as wire:
            assert text_of(wire.generate(prompt=cluster.script("red").prompt)) == "red"
        with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
            celery_app(untrusted).connection().connect()
