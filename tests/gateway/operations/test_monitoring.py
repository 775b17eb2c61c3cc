"""Metrics, status, logs and Flower."""

import json
import re
import signal
import subprocess
from pathlib import Path

import httpx
from prometheus_client.core import CounterMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import TOKENWIRE, Process, environment, wait_for
from tests.support.ports import free_port
from tests.support.wire import text_of
from tokenwire_gateway.operations import metrics


def scrape(gateway):
    families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def values(gateway):
    found = {}
    for sample in scrape(gateway):
        assert sample.labels.pop("model") == "tiny"
        found[" ".join([sample.name.removeprefix("tokenwire_"), *sample.labels.values()])] = (
            sample.value
        )
    return found


def test_metrics_match_a_known_load_on_every_gateway(cluster):
    worker = cluster.add_worker(max_batch=1, name="one", log_format="json")
    first, second = cluster.add_gateway(max_queue=1), cluster.add_gateway()
    prompt = "x" * 27 + cluster.script("abc").prompt  # 40 tokens with the BOS
    held = cluster.script("abcd", gated=True)
    with first.wire() as wire, second.wire() as other:
        wire.generate(id="logged", prompt=prompt)
        other.generate(prompt=prompt, max_tokens=2)
        other.generate(prompt=cluster.script("a", fault="raise", fault_at=1).prompt)
        wire.send("generate", id="moved", prompt=held.prompt)
        held.allow(1)
        wire.until("token")
        wire.send("generate", id="paused", prompt=prompt)
        wire.send("generate", prompt=prompt)
        assert wire.until("error")[-1]["code"] == "overloaded"
        busy = {"queue_depth": 1, "running": 1, "free_slots": 0, "cache_pages_used one": 1}
        wait_for(lambda: busy.items() <= values(second).items())
        status = subprocess.run(
            [*TOKENWIRE, "status", "--url", first.url], capture_output=True, text=True
        )
        rows = [line.split() for line in status.stdout.splitlines()]
        assert ["tiny", "generate", "1", "1", "1", "0"] in rows
        assert rows[-1][:5] == ["one", "tiny", "cpu", "fused", "1/1"]
        wire.send("detach", id="paused")
        wait_for(lambda: first.generation("paused")["state"] == "paused")
        wire.send("stop", id="paused")
        worker.kill()
        held.allow()
        worker.start()
        wire.until("done")
    cluster.wait_until_idle()

    expected = {
        "tokens_total prompt": 40 + 40 + 13 + 13,
        "tokens_total cached": 32,
        "tokens_total completion": 4 + 2 + 1 + 5,
        "finished_total eos_token": 2,
        "finished_total max_length": 1,
        "finished_total error": 1,
        "finished_total user_stopped": 1,
        "refused_total queue": 1,
        "pauses_total": 1,
        "gave_way_total": 0,
        "queue_wait_seconds_count": 5,
        "worker_prompt_tokens_total one": 13,  # since its restart
        "redis_full": 0,
        "failovers_total lease": 1,
        "failovers_total drain": 0,
        "time_to_first_token_seconds_count": 4,
        "time_between_tokens_seconds_count": 3 + 1 + 0 + 4,
        "queue_depth": 0,
        "free_slots": 1,
        "workers": 1,
    }
    found = values(first)
    assert {name: found[name] for name in expected} == expected
    assert found["time_between_tokens_seconds_sum"] > 1.5  # the lease that had to lapse
    assert values(second) == found
    cluster.redis.client.config_set("maxmemory", 1)
    wait_for(lambda: values(first)["redis_full"] == 1)

    lines = [json.loads(line) for line in worker.output.splitlines() if line.startswith("{")]
    (told,) = [line for line in lines if line.get("generation") == "logged"]
    assert told["message"] == "outcome=eos_token prompt_tokens=40 completion_tokens=4"


def test_the_dashboard_asks_for_every_metric_and_for_no_other(system):
    labels = {sample.name: set(sample.labels) for sample in scrape(system.gateway)}
    # These have no series until there are keys.
    for name, (kind, _, label_names) in metrics._KEY_METRICS.items():
        labels[f"tokenwire_{name}" + "_total" * (kind is CounterMetricFamily)] = set(label_names)
    labels["tokenwire_cell_up"] = {"cell"}  # nor this until there are several cells
    dashboard = json.loads((Path(__file__).parents[3] / "deploy/grafana.json").read_text())
    asked = set()
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        names = re.findall(r"tokenwire_\w+", target["expr"])
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"]))))
        assert all(grouped <= labels[name] for name in names)
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= grouped
        asked.update(names)
    assert asked == {name for name in labels if not name.endswith(("_sum", "_count"))}


def test_flower_shows_workers_and_generations_and_its_controls_work(cluster):
    port, gateway = free_port(), cluster.add_gateway()
    settings = environment(redis_url=cluster.redis.url, flower_port=port)
    flower = Process([*TOKENWIRE, "flower"], cluster.folder / "flower.log", settings)
    cluster.processes.append(flower)
    workers = {worker.name: worker for worker in (cluster.add_worker(), cluster.add_worker())}
    api = httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=30, trust_env=False)
    names = {f"tokenwire@{name}" for name in workers}
    flower.wait_until(lambda: set(api.get("/workers?refresh=1").json()) == names)

    for foreign in ({"Origin": "https://foreign.example"}, {"Host": "foreign.example"}):
        assert api.post(f"/worker/shutdown/{min(names)}", headers=foreign).status_code == 403

    def task(id, state):
        def found():
            tasks = api.get("/tasks").json().values()
            return next((t for t in tasks if f".{id}." in t["uuid"] and t["state"] == state), None)

        return wait_for(found)

    endless = cluster.script("abc", endless=True)
    with gateway.wire() as wire:
        wire.generate(id="good", prompt="a secret" + cluster.script("red").prompt)
        wire.generate(id="bad", prompt="a secret" + cluster.script(fault="raise").prompt)
        assert (
            task("good", "SUCCESS")["result"]
            == "{'outcome': 'eos_token', 'prompt_tokens': 21, 'completion_tokens': 2}"
        )
        assert "engine_error" in task("bad", "FAILURE")["exception"]

        for terminate in ("true", "false"):
            wire.send("generate", id=terminate, prompt="a secret" + endless.prompt)
            uuid = task(terminate, "STARTED")["uuid"]
            shown = api.get("/tasks").text + api.get("/workers?refresh=1").text
            assert not any(secret in shown for secret in ("a secret", "@@", cluster.redis.password))
            api.post(f"/task/revoke/{uuid}?terminate={terminate}").raise_for_status()
            assert wire.until("done")[-1]["finish_reason"] == "user_stopped"

        wire.send("generate", id="moved", prompt=endless.prompt, max_tokens=300)
        frames = wire.until("token")
        leaving = workers.pop(gateway.generation("moved")["worker"])
        api.post(f"/worker/shutdown/tokenwire@{leaving.name}").raise_for_status()
        assert text_of(frames + wire.until("done")) == "abc" * 100
    assert (leaving.wait(), gateway.generation("moved")["worker"] in workers) == (0, True)
    assert values(gateway)["failovers_total drain"] == 1
    flower.signal(signal.SIGTERM)
    flower.wait()
