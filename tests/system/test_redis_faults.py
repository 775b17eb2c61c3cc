"""Nothing hangs and no process needs a restart, whatever Redis does."""

import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.cluster import (
    TOKENWIRE,
    Cluster,
    Process,
    RedisServer,
    Worker,
    environment,
    wait_for,
)
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.wire import seqs_of, text_of
from tokenwire import TokenwireError
from tokenwire.bus import keys
from tokenwire.bus.tasks.queues import celery_app
from tokenwire.cli.private_redis import find_server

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
def test_a_log_that_lost_its_tail_is_written_again_or_lost_but_never_spliced(durable, worker_dies):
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
        kept = 5 if worker_dies else 10
        whole = LETTERS[:kept] + LETTERS[kept:].upper()
        assert sweeper.generation(stream.id)["text"] == whole
        durable.gateway.signal(signal.SIGCONT)
        away.start()
        frames += wire.until("done")
    if worker_dies:
        assert (text_of(frames), frames[-1]["error"]["code"]) == (LETTERS[:10], "stream_lost")
        with pytest.raises(TokenwireError, match="stream_lost"):
            list(stream)
        assert stream.text == LETTERS[:10]
    else:
        list(stream)
        assert text_of(frames) == stream.text == whole
    away.kill()
    sweeper.kill()


def test_out_of_memory_refuses_new_work_and_lets_streams_stop_and_end(durable):
    with durable.gateway.wire() as wire:
        wire.send("generate", id="full", prompt=durable.script("a", endless=True).prompt)
        wire.until("token")
        durable.redis.client.config_set("maxmemory", 1)
        try:
            assert_refuses_new_work(durable.gateway, "out of memory")
            ready = durable.gateway.http.get("/ready")
            assert (ready.status_code, "out of memory" in ready.text) == (503, True)
            assert durable.gateway.http.head("/ready").status_code == 503
            assert durable.gateway.http.head("/health").status_code == 200
            wire.until("token", 20)
            wire.send("stop", id="full")
            assert wire.until("done")[-1]["finish_reason"] == "user_stopped"
        finally:
            durable.redis.client.config_set("maxmemory", 0)


@pytest.mark.parametrize("loss", ["evicted", "trimmed"])
@pytest.mark.parametrize("state", ["running", "paused"])
def test_a_short_log_is_stream_lost(durable, loss, state):
    id, client = f"{loss}-{state}", durable.redis.client
    log = keys.LOG + keys.address("", id)
    with durable.gateway.wire() as wire:
        wire.send("generate", id=id, prompt=durable.script("abc", endless=True).prompt)
        wire.until("token", 10)
        if state == "paused":
            wire.send("detach", id=id)
            wait_for(lambda: durable.record(id)["state"] == "paused")
        client.delete(log) if loss == "evicted" else client.xtrim(log, 3, approximate=False)
        if state == "paused":
            wire.send("attach", id=id)
            wire.until("attached")
        assert wire.until("done")[-1]["error"]["code"] == "stream_lost"
    wait_for(lambda: durable.record(id)["state"] != "running")
    assert durable.gateway.http.get(f"/v1/generations/{id}").is_error


def test_a_stream_whose_record_is_evicted_is_stream_lost(durable):
    with durable.gateway.wire() as wire:
        wire.send("generate", id="evicted", prompt=durable.script("abc", endless=True).prompt)
        wire.until("token")
        durable.redis.client.delete(keys.RECORD + keys.address("", "evicted"))
        assert wire.until("done")[-1]["error"]["code"] == "stream_lost"
    durable.wait_until_idle()
    assert not durable.record("evicted")


def test_two_deployments_on_two_databases_keep_their_replies_apart(durable):
    url = durable.redis.url.removesuffix("0") + "3"
    other = durable.add_gateway(redis_url=url)
    worker = Worker(durable.folder, model=durable.model, device="cpu", threads=1, redis_url=url)
    durable.processes.append(worker)
    worker.wait_until(lambda: other.http.get("/ready").is_success)
    scripts = durable.script(LETTERS, gated=True), durable.script(LETTERS.upper(), gated=True)
    with durable.gateway.wire() as first, other.wire() as second:
        for wire, script in zip((first, second), scripts, strict=True):
            wire.send("generate", id="same", prompt=script.prompt)
            wire.until("started")
        wait_for(lambda: len(durable.redis.client.pubsub_channels("*.same")) == 2)
        for wire, script, text in [
            (second, scripts[1], LETTERS.upper()),
            (first, scripts[0], LETTERS),
        ]:
            script.allow()
            assert text_of(wire.until("done")) == text
    other.kill()
    worker.kill()


def test_a_primary_that_turns_read_only_is_left_or_ends_its_streams(cluster, tmp_path):
    """A proxy stands for a name that is moved to the new primary. Its connections stay."""
    old = cluster.redis
    (folder := tmp_path / "replica").mkdir()
    follow = ("--replicaof", "127.0.0.1", str(old.port), "--masterauth", old.password)
    old.client.config_set("masterauth", old.password, "repl-diskless-sync-delay", 0)
    new, proxy = RedisServer(folder, *follow, password=old.password), Proxy(old.port)
    cluster.processes += [new, proxy]
    url = old.url.replace(f":{old.port}/", f":{proxy.port}/")
    worker, gateway = cluster.add_worker(redis_url=url), cluster.add_gateway(redis_url=url)
    impatient = cluster.add_gateway(outage_timeout=0.5)  # its address stays the old one's
    wait_for(lambda: old.client.info("replication").get("slave0", {}).get("state") == "online")
    with gateway.wire() as wire, impatient.wire() as stranded:
        script, frames = begin(cluster, wire)
        stranded.send("attach", id=frames[0]["id"])
        stranded.until("token", 10)
        proxy.target = new.port
        old.client.execute_command("FAILOVER")
        with pytest.raises(ConnectionClosed) as closed:
            stranded.receive()
        script.allow()
        frames += wire.until("done")
        assert (text_of(frames), seqs_of(frames)) == (LETTERS, list(range(30)))
        assert text_of(wire.generate(prompt=cluster.script("red").prompt)) == "red"
    assert closed.value.rcvd.code == 1013
    wait_for(lambda: "read-only" in impatient.http.get("/ready").text)
    assert 1 <= impatient.output.count("only replica") <= 2  # a script's words, and a command's
    assert worker.exit_code is None


@pytest.mark.process
def test_the_documented_acl_serves_every_role_over_a_socket(tmp_path, model_folder):
    docs = (Path(__file__).parents[2] / "docs" / "redis.md").read_text()
    rules = re.search(r"ACL SETUSER (.+?)```", docs, re.DOTALL)[1].split()
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as short,  # a socket's path has a limit
        Cluster(tmp_path, model_folder(), "--unixsocket", f"{short}/redis") as cluster,
    ):
        admin, url = cluster.redis.client, f"unix://tokenwire:PASSWORD@{short}/redis?db=0"
        admin.execute_command("ACL SETUSER", *rules)
        settings = environment(redis_url=url, flower_port=port)
        flower = Process([*TOKENWIRE, "flower"], tmp_path / "flower.log", settings)
        cluster.processes.append(flower)
        gateway, worker = cluster.add_gateway(redis_url=url), cluster.add_worker(redis_url=url)
        api = httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=30, trust_env=False)
        flower.wait_until(lambda: api.get("/workers?refresh=1").json())
        with gateway.wire() as wire:
            assert text_of(wire.generate(prompt=cluster.script("red").prompt)) == "red"
        wait_for(lambda: api.get("/tasks").json())
        assert api.get("/queues/length").json()["active_queues"]
        assert "PASSWORD" not in api.get("/workers?refresh=1").text
        assert gateway.http.get("/metrics").is_success
        assert {entry["object"] for entry in admin.acl_log()} <= {"info", "client|setinfo"}

        admin.execute_command("ACL SETUSER", "tokenwire", "-evalsha")
        wait_for(lambda: "evalsha" in gateway.output and "evalsha" in worker.output)
        assert "ACL forbids" in gateway.http.get("/ready").text
        assert_refuses_new_work(gateway, "ACL forbids")
        admin.execute_command("ACL SETUSER", "tokenwire", "+evalsha")
        wait_for(lambda: gateway.http.get("/ready").is_success)
        assert (gateway.output.count("evalsha"), worker.output.count("evalsha")) == (1, 1)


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


@pytest.mark.needs("openssl")
def test_tls_with_a_password_and_through_a_sentinel(tmp_path, model_folder):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with Cluster(tmp_path, model_folder(), "--tls-port", str(port), *tls) as cluster:
        config, sentinel_port = tmp_path / "sentinel.conf", free_port()
        config.write_text(
            f"bind 127.0.0.1\nport 0\ntls-port {sentinel_port}\ntls-replication yes\n"
            f'tls-ca-cert-file "{certificate}"\nsentinel monitor main 127.0.0.1 {port} 1\n'
        )
        command = [find_server(), config, "--sentinel", *tls]
        cluster.processes.append(Process(command, tmp_path / "sentinel.log"))
        login, trust = f":{cluster.redis.password}@", f"?ssl_ca_certs={certificate}"
        untrusted = f"rediss://{login}localhost:{port}/0"
        cluster.add_worker(redis_url=untrusted + trust)
        url = f"rediss+sentinel://{login}localhost:{sentinel_port}/main{trust}"
        with cluster.add_gateway(redis_url=url).wire() as wire:
            assert text_of(wire.generate(prompt=cluster.script("red").prompt)) == "red"
        with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
            celery_app(untrusted).connection().connect()
