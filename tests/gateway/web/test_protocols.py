"""What a connection sends is bounded, and is taken in turns with nothing lost."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from websockets.asyncio.client import connect

from tests.support.cluster import wait_for
from tests.support.ports import free_port
from tests.support.teams import using
from tokenwire_gateway.streams.fairness import PLACES_PER_KEY
from tokenwire_gateway.web import protocols
from tokenwire_gateway.web.protocols import HEAD_BYTES


def test_a_head_has_a_limit(system):
    assert system.gateway.http.get("/health", headers={"x": "a" * 60_000}).status_code == 200
    with socket.create_connection(("127.0.0.1", system.gateway.port), 60) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nx: ".ljust(HEAD_BYTES + 1, b"a"))
        assert f"at most {HEAD_BYTES} bytes" in client.recv(1000).decode()


def test_a_flood_of_empty_fragments_is_still_one_message(system):
    first, empty, last = b"\x01\x81\0\0\0\0{", b"\x00\x80\0\0\0\0", b"\x80\x81\0\0\0\0}"
    with system.gateway.wire() as wire:
        wire.socket.socket.sendall(first + empty * 50_000 + last)
        assert "type: must be one of" in wire.receive()["message"]
        assert wire.generate(prompt="Hi", max_tokens=1)[-1]["usage"]["completion_tokens"] == 1


def test_a_large_frame_may_follow_auth_at_once(teams):
    with teams.gateway.wire() as wire:
        wire.send("auth", token="plain-key")
        wire.socket.send(json.dumps({"type": "stop", "id": "nobody"}) + " " * 2**21)
        assert wire.until("error")[-1]["code"] == "not_found"


def test_unfinished_uploads_hold_up_only_their_own_keys_large_bodies(teams):
    gateway, large = teams.gateway, "{}" + " " * 2**20
    head = (
        b"POST /v1/completions HTTP/1.1\r\nx-api-key: plain-key\r\ncontent-length: 999999\r\n\r\n"
    )

    def post(key, body):
        return gateway.http.post("/v1/completions", content=body, headers=using(key)).status_code

    uploads = [socket.create_connection(("127.0.0.1", gateway.port)) for _ in range(PLACES_PER_KEY)]
    for upload in uploads:
        upload.sendall(head + b" " * 300_000)
    with ThreadPoolExecutor() as threads:

        def held_up():
            """None while the gateway has yet to read the uploads."""
            waiting = threads.submit(post, "plain-key", large)
            others = [post("counted-key", large) for _ in range(3)]
            assert (*others, post("plain-key", "{}")) == (400,) * 4
            return None if waiting.done() else waiting

        try:
            waiting = wait_for(held_up)
        finally:
            for upload in uploads:
                upload.close()
        assert waiting.result() == 400


def test_a_socket_is_read_although_its_handshake_was_parsed_in_turns(monkeypatch):
    monkeypatch.setattr(protocols, "_PARSE_SECONDS", -1)

    async def echo(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": (await receive())["text"]})

    async def main():
        port, kinds = free_port(), {"http": protocols.HttpProtocol, "ws": protocols.SocketProtocol}
        server = uvicorn.Server(
            uvicorn.Config(echo, port=port, lifespan="off", log_config=None, **kinds)
        )
        serving = asyncio.create_task(server.serve())
        while not server.started:
            await asyncio.sleep(0.01)
        long = {"cookie": "x" * 6000}
        async with connect(f"ws://127.0.0.1:{port}", additional_headers=long, proxy=None) as socket:
            await socket.send("heard")
            assert await asyncio.wait_for(socket.recv(), 30) == "heard"
        server.should_exit = True
        await serving

    asyncio.run(main())
