import json
import select
import socket

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.cluster import wait_for
from tests.support.http import ask
from tests.support.wire import seqs_of, text_of
from tokenwire import limits


def test_a_bounded_queue_with_positions_and_priorities(cluster):
    cluster.add_worker(max_batch=1)
    gateway = cluster.add_gateway(max_queue=4)
    script = cluster.script("a", gated=True)
    with gateway.wire() as wire:
        wire.send("generate", id="running", prompt=script.prompt)
        wire.until("started")
        for id in ("low", "normal-1", "normal-2"):
            wire.send("generate", id=id, prompt=script.prompt, priority=id.partition("-")[0])
            wire.until("accepted")
        pair = gateway.http.post("/v1/completions", json={"prompt": script.prompt, "n": 2})
        assert (pair.status_code, pair.headers["retry-after"]) == (429, "1")
        wire.send("generate", id="high", prompt=script.prompt, priority="high")
        positions = {}
        while positions != {"high": 1, "normal-1": 2, "normal-2": 3, "low": 4}:
            frame = wire.until("queued")[-1]
            positions[frame["id"]] = frame["position"]
        wire.send("generate", prompt=script.prompt)
        error = wire.until("error")[-1]
        assert (error["code"], error["retry_after"]) == ("overloaded", 1)
        assert "4 wait, and the limit is 4" in error["message"]
        script.allow()
        ends = [frame["id"] for frame in wire.until("done", 5) if frame["type"] == "done"]
    assert ends == ["running", "high", "normal-1", "normal-2", "low"]


@pytest.fixture(scope="module")
def pair(_standing_system):
    settings = {"api_keys": "ann:a,bob:b,eve:e", "max_open_per_owner": 2, "requests_per_minute": 5}
    gateways = [_standing_system.add_gateway(**settings) for _ in range(2)]
    yield lambda index, key: gateways[index].wire(
        additional_headers={"Authorization": f"Bearer {key}"}
    )
    for gateway in gateways:
        gateway.kill()


def test_open_generations_count_across_gateways_and_paused_ones_do_not(system, pair):
    prompt = system.script("a", endless=True).prompt
    with pair(0, "a") as first, pair(1, "a") as second, pair(1, "b") as stranger:
        first.send("generate", id="one", prompt=prompt)
        first.until("token")
        second.send("generate", id="two", prompt=prompt)
        second.send("generate", id="three", prompt=prompt)
        assert "2 generations open, and the limit is 2" in second.until("error")[-1]["message"]
        assert stranger.generate(prompt=prompt, max_tokens=1)

        first.send("detach", id="one")
        wait_for(lambda: system.record("one", "ann")["state"] == "paused")
        second.send("generate", id="three", prompt=prompt)
        wait_for(lambda: system.record("three", "ann"))
        first.send("attach", id="one")
        assert first.until("error")[-1]["code"] == "rate_limited"
        for id in ("one", "two", "three"):
            second.send("stop", id=id)
        second.until("done", 2)


def test_the_request_rate_counts_across_gateways(system, pair):
    with pair(0, "e") as first, pair(1, "e") as second:
        for index, wire in enumerate([first, second, first, second, first]):
            wire.generate(id=str(index), prompt="Hi", max_tokens=1)
        assert second.generate(id="0", prompt="Hi", max_tokens=1)  # a retry is free
        second.send("generate", prompt="Hi")
        error = second.receive()
    assert error["code"] == "rate_limited"
    assert 0 < error["retry_after"] <= 12


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"stop": ["a"] * 257}, "stop: "),
        ({"stop": "a" * 1025}, "at most 1024"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": nested(70)}}}, "at most 64 levels"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "a" * 300_000}}}}, "at most 262144 bytes, got 300012"),
        ({"tools": [{"function": {"name": "f"}}] * 257}, "at most 256"),
        ({"logit_bias": {str(token): 1 for token in range(4097)}}, "at most 4096"),
        ({"messages": [{}] * 4097}, "messages: list should have at most 4096"),
        ({"stop": ["a"] * 50_001}, "at most 50000 values"),
        ({"unknown": [[]] * 400_000}, "at most 1100000 commas and brackets"),
        ({"top_logprobs": 21}, "less than or equal to 20, got 21"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_limits_are_named(system, options, named):
    response = system.gateway.http.post(
        "/v1/chat/completions", json={"messages": ask("Hi")} | options
    )
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_a_body_or_frame_that_is_too_large(system, wire):
    with socket.create_connection(("127.0.0.1", system.gateway.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    many = {"prompt": "a" * 2**20, "n": 33}
    assert system.gateway.http.post("/v1/completions", json=many).status_code == 413
    unannounced = iter([b" " * 2**20] * 9)
    assert system.gateway.http.post("/v1/completions", content=unannounced).status_code == 413
    wire.send("generate", id="long", prompt="a" * limits.MESSAGE_BYTES)
    assert wire.receive().items() >= {"code": "too_large", "id": "long"}.items()
    with pytest.raises(ConnectionClosed) as closed:
        wire.generate(prompt="a" * limits.REQUEST_BYTES)
    assert closed.value.rcvd is None or closed.value.rcvd.code == 1009  # a reset may overtake it


def test_generations_on_one_socket(cluster):
    cluster.add_worker(max_batch=1)
    prompt = cluster.script("a", gated=True).prompt
    with cluster.add_gateway(max_queue=2000).wire() as wire:
        for index in range(limits.GENERATIONS_PER_SOCKET + 1):
            wire.send("generate", id=str(index), prompt=prompt)
        error = wire.until("error")[-1]
    assert (error["id"], error["code"]) == ("1024", "rate_limited")


def stalled_socket(gateway):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", gateway.port))
    return gateway.wire(sock=connection, max_queue=1, ping_interval=None, close_timeout=0.1)


WORDY = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "top_logprobs": 20, "seed": 1}


def test_a_stalled_reader_delays_nobody_and_then_gets_every_token(system, wire):
    with stalled_socket(system.gateway) as stalled:
        for index in range(6):
            stalled.send("generate", id=f"stalled-{index}", **WORDY)
        expected = wire.generate(**WORDY)
        assert 6 * len(json.dumps(expected)) > 6 * 2**20  # more than every buffer on the way
        wait_for(lambda: system.record("stalled-5")["state"] == "done")
        frames = stalled.until("done", 6)
    for index in range(6):
        own = [frame for frame in frames if frame["id"] == f"stalled-{index}"]
        assert (seqs_of(own), text_of(own)) == (seqs_of(expected), text_of(expected))


def test_a_reader_that_stays_stalled_is_dropped(system):
    gateway = system.add_gateway(send_timeout=0.5)
    with stalled_socket(gateway) as stalled:
        prompt = system.script("a", endless=True).prompt
        stalled.send("generate", id="dropped", prompt=prompt)
        for _ in range(7):
            stalled.send("generate", **WORDY | {"max_tokens": 2000})
        wait_for(lambda: system.record("dropped").get("state") == "running")
        wait_for(lambda: system.record("dropped")["state"] == "paused")
    gateway.kill()


def test_a_large_body_that_only_trickles_gives_up_its_place(system):
    gateway = system.add_gateway(send_timeout=0.5)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(head + b" " * (2**18 + 1))

        def is_refused():
            connection.sendall(b" ")
            return select.select([connection], [], [], 0.05)[0]

        wait_for(is_refused, timeout=20)
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")
    gateway.kill()
