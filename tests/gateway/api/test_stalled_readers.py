"""A send that never returns is given up, also where TCP finds nothing wrong."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import uvicorn
from starlette.responses import Response
from uvicorn.server import ServerState

from tokenwire.protocol import encode
from tokenwire_gateway.api import answer
from tokenwire_gateway.api.answer import Answer, Followed, HangUp
from tokenwire_gateway.api.event_stream import EventStream
from tokenwire_gateway.web.protocols import SocketProtocol


async def stall_an_answer(abandoned):
    async def tokens():
        while True:
            yield [encode("token", seq=1, text="a")]

    async def abandon(caller, id, error):
        abandoned.append(error.message)

    async def send(message):
        if b"token" in message.get("body", b""):
            await never.wait()

    never = asyncio.Event()
    generations = SimpleNamespace(
        settings=SimpleNamespace(send_timeout=0.05),
        drain_expired=never,
        view=lambda *_: nullcontext(tokens()),
        abandon=abandon,
    )
    followed = Followed(SimpleNamespace(revoked=never), "id", hang_up=HangUp.STOP)
    await Answer(generations, followed, EventStream(0))({}, never.wait, send)


def test_a_stalled_answer_ends_its_generation_with_an_error(monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.01)
    asyncio.run(asyncio.wait_for(stall_an_answer(abandoned := []), 30))
    assert abandoned == ["the client stopped reading its answer; try again shortly"]


def test_a_stalled_socket_fails_its_send():
    async def send():
        config = uvicorn.Config(Response(), ws_ping_timeout=0.05, log_config=None)
        protocol = SocketProtocol(config, ServerState(), {})
        protocol.pause_writing()
        sending = asyncio.create_task(protocol.send({"type": "websocket.send", "text": "a"}))
        await asyncio.wait([sending], timeout=30)
        sending.result()

    with pytest.raises(TimeoutError):
        asyncio.run(send())
