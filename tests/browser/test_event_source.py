from tests.support.proxy import Forwarder

WATCH = """id => {
  window.seen = [];
  window.opens = 0;
  window.source = new EventSource(`/v1/generations/${id}/events`);
  source.onopen = () => opens++;
  source.onmessage = message => seen.push(JSON.parse(message.data));
  window.text = () => seen.map(event => event.text ?? "").join("");
}"""


def test_an_event_source_carries_on_through_another_gateway_and_stops_at_the_end(system, page):
    dying = system.add_gateway()
    script = system.script("Hello", " world", "日", "\n\n", "!", gated=True)
    id = dying.http.post("/v1/generations", json={"prompt": script.prompt}).json()["id"]
    with Forwarder(lambda: [dying.port, system.gateway.port]) as balancer:
        page.goto(f"{balancer.url}/health")
        page.evaluate(WATCH, id)
        script.allow(3)  # into the middle of a character
        page.wait_for_function("() => seen.filter(event => event.type === 'token').length === 3")
        dying.kill()
        script.allow()
        page.wait_for_function("() => source.readyState === EventSource.CLOSED")
    seen = [event for event in page.evaluate("seen") if "seq" in event]
    assert [event["seq"] for event in seen] == list(range(len(script.ids) + 4))
    assert (page.evaluate("text()"), page.evaluate("opens")) == ("Hello world日\n\n!", 2)
    assert seen[-1]["finish_reason"] == "eos_token"
