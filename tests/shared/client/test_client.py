import asyncio
import threading

import pytest

from tests.support.cluster import wait_for
from tests.support.false_gateway import LASTING_FAULTS, false_gateway
from tests.support.ports import free_port
from tokenwire import AsyncClient, Client, TokenwireError, limits
from tokenwire.client.link import socket_url
from tokenwire.client.transcript import Transcript

KEY = "a-key-for-tests"


@pytest.fixture
def client(system):
    with system.gateway.client() as client:
        yield client


def test_a_stream_and_a_second_viewer(system, client):
    script = system.script("red", " EN")
    stream = client.generate(script.prompt, logprobs=True, stop="ENDING", max_tokens=2)
    tokens = list(stream)
    assert [(token.token_id, token.text) for token in tokens] == [
        (script.ids[0], "red"),
        (script.ids[1], " "),
        (None, "EN"),
    ]
    assert tokens[0].logprob == pytest.approx(0)
    assert (stream.text, stream.token_ids) == ("red EN", script.ids)
    assert (stream.finish_reason, stream.usage["completion_tokens"]) == ("max_length", 2)
    assert list(client.attach(stream.id)) == tokens


def test_stop_from_another_thread_while_iterating(system, client):
    stream = client.generate(system.script("a", endless=True).prompt)
    first = next(stream)
    stopper = threading.Thread(target=stream.stop)
    stopper.start()
    assert first.text + "".join(token.text for token in stream) == stream.text
    stopper.join()
    assert stream.finish_reason == "user_stopped"


def test_leaving_early_stops_only_a_foreground_generation_of_its_own(system, client):
    prompt = system.script("a", endless=True).prompt
    with client.generate(prompt) as own:
        with client.attach(own.id) as viewer:
            next(viewer)
        assert system.gateway.generation(own.id)["state"] == "running"
    assert system.gateway.generation(own.id)["finish_reason"] == "user_stopped"
    with client.generate(prompt, background=True, max_tokens=50) as background:
        next(background)
    assert len(list(client.attach(background.id))) == 50


def test_a_stream_that_is_dropped_stops_watching(system, client):
    id = client.generate(system.script("a", endless=True).prompt).id
    wait_for(lambda: system.gateway.generation(id)["state"] == "paused")


def test_failures_raise(system, client):
    with pytest.raises(TokenwireError, match="did you mean top_p"):
        client.generate("Hello", topp=1)
    with pytest.raises(TokenwireError, match="not_found"):
        client.attach("nothing")
    stream = client.generate(system.script("abc", fault="raise", fault_at=2).prompt)
    with pytest.raises(TokenwireError) as raised:
        list(stream)
    assert (raised.value.code, stream.text, stream.finish_reason) == ("engine_error", "ab", "error")


def test_a_gateway_that_is_down_is_skipped_or_named(system):
    down = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(TokenwireError, match="can't reach a gateway at ws://127"):
        Client(down).generate("Hello")
    stream = Client([down, system.gateway.url]).generate(system.script("red").prompt)
    assert "".join(token.text for token in stream) == "red"


def test_it_resumes_by_itself_and_gives_up_in_the_end(system):
    gateway = system.add_gateway()
    script = system.script("abcdef", gated=True)
    stream = gateway.client().generate(script.prompt)
    impatient = gateway.client(reconnect_timeout=0.1).attach(stream.id)
    script.allow(2)
    assert next(stream).text == "a"
    gateway.kill()
    script.allow()
    with pytest.raises(TokenwireError, match="unavailable"):
        list(impatient)
    gateway.start()
    assert "".join(token.text for token in stream) == "bcdef"
    gateway.kill()


def test_the_async_client(system):
    async def main():
        async with AsyncClient(system.gateway.url) as client:

            async def text(word):
                stream = client.generate(system.script(word).prompt)
                return "".join([token.text async for token in stream])

            assert await asyncio.gather(text("one"), text("two")) == ["one", "two"]
            endless = system.script("a", endless=True).prompt
            async with client.generate(endless) as stream:
                async for _ in stream:
                    await stream.stop()
            assert stream.finish_reason == "user_stopped"
            return await client.generate(endless)

    left_open = asyncio.run(main())
    wait_for(lambda: system.gateway.generation(left_open.id)["finish_reason"] == "user_stopped")


def test_the_transcript_ignores_what_it_does_not_know_or_has_seen():
    transcript = Transcript("x", {"prompt": "Hi"})
    assert transcript.opening() == [{"type": "generate", "id": "x", "prompt": "Hi"}]
    token = {"type": "token", "seq": 2, "token_id": 5, "text": "a", "colour": "red"}
    news = [{"type": "novel", "seq": 1}, {"type": "weather"}]
    for frame in ({"type": "accepted", "seq": 0, "model": "m"}, *news, token, token):
        transcript.receive(frame)
    assert transcript.token_ids == [5]
    assert transcript.opening() == [{"type": "attach", "id": "x", "after": 2, "crc": 0xE8B7BE43}]


@pytest.mark.parametrize(
    "url", ["host:81", "http://host:81/", "http://host:81/v1", "ws://host:81/v1/ws"]
)
def test_ways_to_write_a_url(url):
    assert socket_url(url) == "ws://host:81/v1/ws"


@pytest.mark.parametrize("times", [1, 4])
def test_a_request_over_the_frame_limit_fails_at_once(client, times):
    with pytest.raises(TokenwireError, match=f"too_large: .* {limits.MESSAGE_BYTES} bytes"):
        list(client.generate("a" * limits.MESSAGE_BYTES * times))


@pytest.mark.parametrize("fault", LASTING_FAULTS)
def test_a_lasting_fault_is_reported_in_the_end(fault):
    frames, report = LASTING_FAULTS[fault]
    with false_gateway(frames) as url, pytest.raises(TokenwireError, match=report):
        list(Client(url, api_key=lambda: "key", reconnect_timeout=0.5).generate("Hello"))


@pytest.fixture(scope="module")
def locked(_standing_system):
    gateway = _standing_system.add_gateway(api_keys=f"shop:{KEY}")
    yield gateway
    gateway.kill()


def test_a_key_may_come_from_any_kind_of_function(system, locked):
    async def key():
        await asyncio.sleep(0)
        return KEY

    def offline():
        raise ConnectionError("no login server")

    async def text(api_key):
        async with AsyncClient(locked.url, api_key=api_key) as client:
            stream = client.generate(system.script("red").prompt)
            assert [token.text async for token in stream] == ["red", ""]
            return (await client.read(stream.id))["text"]

    for api_key in (key, lambda: key(), lambda: KEY):
        assert asyncio.run(text(api_key)) == "red"
    with pytest.raises(TokenwireError, match=r"the api_key function failed: .*no login server"):
        asyncio.run(text(offline))
    with pytest.raises(TypeError, match="must give a str, got dict"):
        asyncio.run(text(lambda: {"token": KEY}))


def test_a_back_end_starts_what_its_user_watches(system, locked, monkeypatch):
    monkeypatch.setattr(limits, "PAGE", 2)
    back_end = Client([f"127.0.0.1:{free_port()}", locked.url], api_key=KEY)
    prompt, endless = system.script("red").prompt, system.script("a", endless=True).prompt
    ids = [back_end.start(prompt, chat="c", metadata={"n": n}, subject="ann") for n in range(3)]
    ann = locked.client(api_key=back_end.mint_token("ann", max_tokens=5))
    assert "".join(token.text for token in ann.attach(ids[0])) == "red"
    assert [each["metadata"]["n"] for each in ann.generations(chat="c")] == [2, 1, 0]
    assert [each["id"] for each in back_end.generations(limit=1, subject="ann")] == ids[2:]
    assert back_end.generations(chat="c") == []
    with pytest.raises(TokenwireError, match="forbidden: max_tokens"):
        ann.start(prompt, max_tokens=6)

    first, second = (back_end.generate(endless, subject="ann") for _ in range(2))
    first.stop()
    back_end.stop(second.id, subject="ann")
    list(second)
    assert ann.read(first.id)["finish_reason"] == second.finish_reason == "user_stopped"
    back_end.delete(first.id, subject="ann")
    with pytest.raises(TokenwireError, match="not_found"):
        ann.read(first.id)
