"""A gateway of several processes on one port."""

import signal
import socket
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.support.cluster import Gateway, wait_for
from tests.support.http import payloads
from tests.support.teams import using

KEYS = '[app]\nkeys = ["app"]\n[slow]\nkeys = ["slow"]\nrequests_per_minute = 1\n'


@pytest.fixture
def gateway(system, tmp_path):
    (keys_file := tmp_path / "keys.toml").write_text(KEYS)
    gateway = Gateway(tmp_path, redis_url=system.redis.url, keys_file=keys_file, processes=2)
    try:
        yield gateway.wait_until_up()
    finally:
        gateway.kill()
    assert "Traceback" not in gateway.output


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def processes_of(gateway):
    return list(filter(is_running, psutil.Process(gateway.pid).children()))


def client_of_each(gateway, stack):
    """Each has its one connection to another process: the only one that was awake to accept."""
    clients, processes = [], processes_of(gateway)
    for asleep in reversed(processes):
        client = httpx.Client(base_url=gateway.url, timeout=60, trust_env=False, verify=False)
        asleep.suspend()
        stack.enter_context(client).get("/health").raise_for_status()
        asleep.resume()
        clients.append(client)
    return clients


def test_they_act_as_one_and_sigterm_drains_them_all(system, gateway):
    with ExitStack() as stack:
        first, second = client_of_each(gateway, stack)
        minted = first.post("/v1/tokens", json={"subject": "ann"}, headers=using("app")).json()
        assert second.get("/v1/models", headers=using(minted["token"])).is_success
        call = {"json": {"prompt": "Hi", "max_tokens": 1}, "headers": using("slow")}
        statuses = [each.post("/v1/completions", **call).status_code for each in (first, second)]
        assert statuses == [200, 429]
        refused = 'tokenwire_refused_total{limit="key_rate",model="tiny"}'
        assert all(refused in each.get("/metrics").text for each in (first, second))

        script, processes = system.script("a", endless=True), processes_of(gateway)
        body = {"prompt": script.prompt, "stream": True, "max_tokens": 100}
        call = {"json": body, "headers": using("app")}
        streams = [each.stream("POST", "/v1/completions", **call) for each in (first, second)]
        answers = list(map(stack.enter_context, streams))
        gateway.signal(signal.SIGTERM)

        def refuses():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", gateway.port))

        wait_for(refuses)
        for answer in answers:
            chunks = payloads(answer.iter_lines())
            assert "".join(each["choices"][0]["text"] for each in chunks[:-1]) == "a" * 100
    assert gateway.wait() == 0
    assert not any(map(is_running, processes))


def test_one_that_dies_is_replaced_in_its_own_time_and_none_outlives_the_parent(gateway, tmp_path):
    with ExitStack() as stack:
        client_of_each(gateway, stack)  # so that both have read the keys
    victim, survivor = processes_of(gateway)
    (tmp_path / "keys.toml").write_text("[broken")
    victim.kill()
    wait_for(lambda: "exited with status 2; restarting it" in gateway.output)
    assert "was killed by signal 9" in gateway.output
    models = f"{gateway.url}/v1/models"
    assert httpx.get(models, headers=using("app"), trust_env=False).is_success

    (tmp_path / "keys.toml").write_text('[new]\nkeys = ["new"]\n')
    survivor.suspend()
    assert httpx.get(models, headers=using("new"), trust_env=False, timeout=60).is_success
    processes = processes_of(gateway)
    assert len(processes) == 2
    gateway.kill()
    wait_for(lambda: not any(map(is_running, processes)))


def test_wrong_keys_end_the_start_and_are_told_once(system, tmp_path):
    (keys_file := tmp_path / "keys.toml").write_text("[broken")
    gateway = Gateway(tmp_path, redis_url=system.redis.url, keys_file=keys_file, processes=3)
    try:
        assert (gateway.wait(), gateway.output.count("keys.toml")) == (2, 1)
    finally:
        gateway.kill()
