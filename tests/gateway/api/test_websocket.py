"""A socket has one relay for each id, and a relay that fails says so."""

import asyncio
import json
from contextlib import contextmanager
from types import SimpleNamespace

from starlette.websockets import WebSocket

from tokenwire.bus.lifecycle.watch import Progress
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.access.caller import ApiKey, Caller
from tokenwire_gateway.api.websocket import Connection


class ScriptedViewer:
    def __init__(self):
        self.frames = asyncio.Queue()

    async def __aiter__(self):
        while not isinstance(frame := await self.frames.get(), Exception):
            yield [frame]
        raise frame


class Rig:
    """A connection whose commands and viewers are in the test's hands."""

    settings = GatewaySettings(_env_file=None)

    def __init__(self):
        self.commands, self.sent, self.viewers = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()
        self.watching = 0
        self.commands.put_nowait({"type": "websocket.connect"})
        scope = {"type": "websocket", "headers": [], "query_string": b"", "path": "/v1/ws"}
        caller = Caller(ApiKey(self.settings))
        anyone = SimpleNamespace(requires_keys=False, identify=lambda credential: caller)
        socket = WebSocket(scope, self.commands.get, self.sent.put)
        self.serving = asyncio.create_task(Connection(socket, self, anyone).serve())

    async def attach(self, *arguments):
        return Progress("running", 0, 0), None

    @contextmanager
    def view(self, *arguments):
        self.watching += 1
        self.viewers.put_nowait(viewer := ScriptedViewer())
        try:
            yield viewer
        finally:
            self.watching -= 1

    def send(self, kind):
        text = json.dumps({"type": kind, "id": "a"})
        self.commands.put_nowait({"type": "websocket.receive", "text": text})

    async def receive(self):
        while "text" not in (message := await asyncio.wait_for(self.sent.get(), 30)):
            pass
        return json.loads(message["text"])

    async def watch(self):
        self.send("attach")
        assert (await self.receive())["type"] == "attached"
        return await self.viewers.get()


def test_a_relay_that_is_replaced_or_detached_sends_nothing_more():
    async def scenario():
        rig = Rig()
        first, second = await rig.watch(), await rig.watch()
        first.frames.put_nowait('{"type":"token","from":"a relay that was replaced"}')
        second.frames.put_nowait('{"type":"token"}')
        assert (await rig.receive(), rig.watching) == ({"type": "token"}, 1)
        rig.send("detach")
        rig.send("nonsense")
        assert (await rig.receive())["type"] == "error"
        await asyncio.sleep(0)
        assert (rig.sent.qsize(), rig.watching) == (0, 0)

    asyncio.run(scenario())


def test_an_exception_in_a_relay_reaches_its_client_and_the_log(caplog):
    async def scenario():
        rig = Rig()
        (await rig.watch()).frames.put_nowait(RuntimeError("a scripted fault"))
        error = await rig.receive()
        assert (error["type"], error["id"], error["code"]) == ("error", "a", "internal_error")
        await rig.watch()

    asyncio.run(scenario())
    assert "a scripted fault" in caplog.text
