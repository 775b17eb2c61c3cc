import signal

from tests.support.cluster import wait_for


def test_health_readiness_and_models_follow_the_pool(cluster):
    gateway = cluster.add_gateway()
    assert gateway.http.get("/health").json() == {"status": "ok"}
    assert gateway.http.get("/ready").status_code == 503
    with gateway.wire() as wire:
        wire.send("generate", prompt="Hello")
        assert wire.receive()["code"] == "unavailable"

        workers = [cluster.add_worker(served_name=name) for name in ("one", "two")]
        assert gateway.http.get("/ready").status_code == 200
        models = gateway.http.get("/v1/models").json()["data"]
        assert [(m["id"], m["max_model_len"]) for m in models] == [("one", 2048), ("two", 2048)]
        wire.send("generate", prompt="Hello")
        assert wire.receive()["message"] == "model: required while several are served: one, two"
        wire.generate(id="routed", prompt="Hello", model="two", max_tokens=1)
        assert gateway.generation("routed")["worker"] == workers[1].name

    for worker in workers:
        worker.signal(signal.SIGTERM)
    wait_for(lambda: gateway.http.get("/ready").status_code == 503)
    assert gateway.http.get("/v1/models").json()["data"] == []
    assert [worker.wait() for worker in workers] == [0, 0]


def test_reading_a_generation(system, wire):
    wire.generate(id="read", prompt=system.script("red", " blue").prompt)
    assert system.other_gateway.generation("read") == {
        "id": "read",
        "model": "tiny",
        "state": "done",
        "worker": system.worker.name,
        "text": "red blue",
        "usage": {"prompt_tokens": 13, "cached_tokens": 0, "completion_tokens": 3},
        "finish_reason": "eos_token",
        "error": None,
    }


def test_what_does_not_exist_is_a_404_with_an_error_body(system):
    for path in ("/v1/generations/none", "/v1/generations/a.b%20c", "/v2/nothing"):
        response = system.gateway.http.get(path)
        assert (response.status_code, response.json()["error"]["code"]) == (404, "not_found")
