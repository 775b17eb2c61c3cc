"""An HTTP answer is whole, or says that it is not, whatever befalls its gateway."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.http import numbered, payloads
from tests.support.proxy import Forwarder

TOKENS = 300


@pytest.fixture(scope="module")
def pool(tmp_path_factory, model_folder):
    with Cluster(tmp_path_factory.mktemp("answers"), model_folder()) as cluster:
        cluster.add_worker()
        cluster.sound = cluster.add_gateway()
        yield cluster


@contextmanager
def faulty_gateway(pool, **settings):
    """A gateway with a `line` to Redis of its own."""
    with Forwarder(lambda: [pool.redis.port]) as line:
        url = pool.redis.url.replace(f":{pool.redis.port}/", f":{line.port}/")
        gateway = pool.add_gateway(redis_url=url, **settings)
        gateway.line = line
        yield gateway
        gateway.kill()
    assert "Traceback" not in gateway.output


def newest(pool):
    return pool.sound.http.get("/v1/generations?limit=1").json()["data"][0]


def call_in_mid_reply(pool, gateway, threads, tokens=TOKENS):
    script = pool.script("a", endless=True)
    body = {"prompt": script.prompt, "max_tokens": tokens}
    call = threads.submit(gateway.http.post, "/v1/completions", json=body)
    wait_for(lambda: script.computed > 5)
    return call


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_a_gateway_that_was_away_for_8_seconds_answers_in_full(pool, fault):
    with faulty_gateway(pool) as gateway, ThreadPoolExecutor() as threads:
        call = call_in_mid_reply(pool, gateway, threads)
        gateway.signal(signal.SIGSTOP) if fault == "frozen" else gateway.line.hold()
        left = pool.redis.client.time()[0]
        wait_for(lambda: newest(pool)["state"] != "running")
        wait_for(lambda: pool.redis.client.time()[0] > left + 8, interval=0.2)
        gateway.signal(signal.SIGCONT) if fault == "frozen" else gateway.line.release()
        (choice,) = call.result(60).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("a" * TOKENS, "length")


def test_a_gateway_that_was_away_too_long_answers_with_an_error(cluster):
    cluster.add_worker()
    cluster.sound = cluster.add_gateway(outage_timeout=1)
    with faulty_gateway(cluster, outage_timeout=1) as gateway, ThreadPoolExecutor() as threads:
        for is_frozen in (True, False):
            call = call_in_mid_reply(cluster, gateway, threads, tokens=2000)
            gateway.signal(signal.SIGSTOP) if is_frozen else gateway.line.hold()
            wait_for(lambda: newest(cluster)["state"] == "done", interval=0.1)
            gateway.signal(signal.SIGCONT) if is_frozen else gateway.line.release()
            response, ended = call.result(60), newest(cluster)
            assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
            assert (ended["finish_reason"], ended["error"]["code"]) == ("error", "unavailable")


def test_a_leaving_gateway_fails_a_plain_call_and_breaks_a_resumable_one(pool):
    with faulty_gateway(pool, drain_timeout=0.1) as gateway:
        body = {"prompt": pool.script("a", endless=True).prompt, "max_tokens": 2000}
        id = gateway.http.post("/v1/generations", json=body).json()["id"]
        with (
            gateway.http.stream("GET", f"/v1/generations/{id}/events") as resumable,
            gateway.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as plain,
        ):
            gateway.signal(signal.SIGTERM)
            assert payloads(plain.iter_lines())[-1]["error"]["code"] == "unavailable"
            with pytest.raises(httpx.RemoteProtocolError):
                list(numbered(resumable.iter_lines()))
        gateway.wait()
    assert "ERROR" not in gateway.output.replace("status=200 error=unavailable", "").upper()
    assert "route=/v1/completions status=200 error=unavailable" in gateway.output
    assert "shutting down" in newest(pool)["error"]["message"]
    wait_for(lambda: pool.sound.generation(id)["state"] == "paused")


def test_when_one_choice_fails_the_others_do_not_count_as_stopped_by_the_user(system):
    endless = system.script("a", endless=True)
    body = {"prompt": [endless.prompt, "a" * 3000], "max_tokens": 2000}
    assert system.gateway.http.post("/v1/completions", json=body).status_code == 400
    ends = system.gateway.http.get("/v1/generations?limit=2").json()["data"]
    assert [each["finish_reason"] for each in ends] == ["error", "error"]


def test_an_event_source_is_told_to_come_back_while_redis_is_away(pool):
    with faulty_gateway(pool) as gateway:
        gateway.line.hold()
        path = "/v1/generations/any/events"
        response = gateway.http.get(path, headers={"Accept": "text/event-stream"})
        assert (response.status_code, response.text[:12]) == (200, "retry: 1000\n")
        assert payloads(response.text.split("\n"))[0]["code"] == "unavailable"
        assert gateway.http.get(path).status_code == 503
