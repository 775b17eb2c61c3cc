"""deploy/nginx.conf, in front of a gateway that goes and comes back."""

import signal
from pathlib import Path

import httpx
import pytest

from tests.support.cluster import Process
from tests.support.ports import free_port
from tests.support.teams import using
from tokenwire import limits

pytestmark = pytest.mark.needs("nginx")

CONFIG = Path(__file__).parents[2] / "deploy/nginx.conf"
WATCH = """url => {
  window.seen = [];
  window.source = new EventSource(url);
  source.onmessage = message => seen.push(JSON.parse(message.data));
  window.count = type => seen.filter(event => event.type === type).length;
}"""


@pytest.fixture
def proxy(system, tmp_path):
    """Its `gateway` lets in pages of the system's first gateway."""
    gateway = system.add_gateway(api_keys="shop:key", cors_origins=system.gateway.url)
    port, config = free_port(), CONFIG.read_text()
    for old, new in {
        "/tmp/": f"{tmp_path}/",
        "listen 8080": f"listen 127.0.0.1:{port}",
        "gateway:8000": f"127.0.0.1:{gateway.port}",
    }.items():
        config = config.replace(old, new)
    (tmp_path / "nginx.conf").write_text(config)
    nginx = Process(["nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf"], tmp_path / "log")
    nginx.gateway, nginx.url = gateway, f"http://127.0.0.1:{port}"
    try:
        with httpx.Client(base_url=nginx.url, timeout=60, trust_env=False) as nginx.http:
            nginx.wait_until(lambda: nginx.http.get("/health").is_success)
            yield nginx
    finally:
        nginx.signal(signal.SIGTERM)
        nginx.wait()
        gateway.kill()


def test_event_sources_carry_on_and_no_token_is_logged(system, proxy, page):
    script = system.script("Hello", " world", "!", gated=True)
    with proxy.gateway.client(api_key="key") as client:
        id = client.start(prompt=script.prompt, subject="ann")
        token = client.mint_token("ann", generation=id)
    events = f"/v1/generations/{id}/events?token={token}"
    tabs = {proxy.url: page, system.gateway.url: page.context.new_page()}
    script.allow(1)
    for origin, tab in tabs.items():
        tab.goto(f"{origin}/health")
        tab.evaluate(WATCH, proxy.url + events)
        tab.wait_for_function("() => count('token') === 1")

    proxy.gateway.kill()
    for tab in tabs.values():
        tab.wait_for_function("() => count('error') || source.readyState === EventSource.CLOSED")
        assert tab.evaluate("seen.at(-1).code") == "unavailable"
    sse = using("key") | {"Accept": "text/event-stream", "Referer": proxy.url + events}
    others = [
        proxy.http.get(events),
        proxy.http.post(events.replace("/events", "/stop"), headers=sse),
        proxy.http.post("/v1/completions", headers=sse),
    ]
    assert [answer.status_code for answer in others] == [502] * 3
    assert proxy.http.post(events, content=bytes(limits.REQUEST_BYTES + 1)).status_code == 413

    proxy.gateway.start()
    script.allow()
    for tab in tabs.values():
        tab.wait_for_function("() => source.readyState === EventSource.CLOSED")
        seen = [event for event in tab.evaluate("seen") if "seq" in event]
        assert "".join(event.get("text", "") for event in seen) == "Hello world!"
        assert seen[-1]["finish_reason"] == "eos_token"
    assert "502 for a POST" in proxy.output
    assert token not in proxy.output + proxy.gateway.output
