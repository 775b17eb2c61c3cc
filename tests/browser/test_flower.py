"""Flower says what is so, also after a worker's death and after a silence."""

import httpx
from playwright.sync_api import expect

from tests.support.cluster import TOKENWIRE, Process, environment, wait_for
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.teams import start

SUBJECT = "Zoë<img src=x onerror=alert(1)>\x1b[2J"


class Silencer(Proxy):
    """The connections that are open stay so, and carry nothing more."""

    silent = ()

    def silence(self):
        self.silent = set(self._sockets)

    def _send(self, chunks, sink):
        for _, data in iter(chunks.get, None):
            if sink not in self.silent:
                sink.sendall(data)


def test_only_live_tasks_are_started_and_any_task_stops_its_generation(cluster, page, request):
    port, proxy = free_port(), Silencer(cluster.redis.port)
    request.addfinalizer(proxy.kill)
    url = f"http://127.0.0.1:{port}"
    redis_url = cluster.redis.url.replace(f":{cluster.redis.port}", f":{proxy.port}")
    settings = environment(redis_url=redis_url, flower_port=port)
    flower = Process([*TOKENWIRE, "flower"], cluster.folder / "flower.log", settings)
    cluster.processes.append(flower)
    gateway, worker = cluster.add_gateway(api_keys="shop:key"), cluster.add_worker(name="same")
    api = httpx.Client(base_url=f"{url}/api", timeout=30, trust_env=False)
    flower.wait_until(lambda: api.get("/workers?refresh=1").json())

    def states():
        return sorted(task["state"] for task in api.get("/tasks").json().values())

    prompt, owner = cluster.script("a", gated=True, endless=True), f"shop:{SUBJECT}"
    start(gateway, "key", prompt.prompt, id="long", subject=SUBJECT, max_tokens=2000)
    wait_for(lambda: states() == ["STARTED"])
    (first,) = api.get("/tasks").json()
    worker.kill()
    worker.start()  # under its old name, as `up` would
    wait_for(lambda: states() == ["RETRY", "STARTED"])

    page.goto(f"{url}/tasks")
    shown = repr({"key": "shop", "user": SUBJECT, "model": "tiny"})
    expect(page.get_by_role("cell", name=shown, exact=True)).to_have_count(2)
    expect(page.locator("td img")).to_have_count(0)
    expect(page.get_by_role("cell", name="STARTED", exact=True)).to_have_count(1)
    page.goto(f"{url}/task/{first}")
    expect(page.get_by_text(shown)).to_be_visible()
    page.get_by_role("button", name="Revoke").click()
    expect(page.get_by_text("Revoked")).to_be_visible()
    prompt.allow()
    wait_for(lambda: cluster.record("long", owner).get("finish_reason") == "user_stopped")
    wait_for(lambda: states() == ["LOST", "SUCCESS"])

    for button in ("pool/grow", "pool/shrink", "pool/restart", "queue/cancel-consumer"):
        refused = api.post(f"/worker/{button}/tokenwire@same?queue=q")
        assert refused.status_code == 403 and ": a worker" in refused.text

    def heartbeats():
        return httpx.get(f"{url}/workers?json=1").json()["data"][0]["worker-heartbeat"]

    proxy.silence()
    flower.wait_until(lambda: "dropping stale connection" in flower.output, interval=0.2)
    before = heartbeats()
    wait_for(lambda: heartbeats() > before, interval=0.2)
