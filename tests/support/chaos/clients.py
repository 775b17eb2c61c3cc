"""One reply through one kind of client, with no more retrying than that kind does."""

import asyncio
import json
import random
import time
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import aiohttp

from tests.support.teams import using
from tests.support.wire import text_of

# These come back for their reply, so only a loss of Redis's data excuses an error.
RESUMING = ("socket", "events", "idempotent")
KINDS = (*RESUMING, "whole", "streamed")
BROKEN = "connection broken"
BREAKS = (aiohttp.ClientError, OSError)
WELL_BEHAVED = ("shop", "support")  # each is a key, and its name
STREAM_SECONDS = 180


class Setback(NamedTuple):
    """An error that one connection ended in, whether or not its client then tried again."""

    code: str
    message: str
    began: float  # on the clock that Redis reads too
    ended: float


@dataclass
class Stream:
    kind: str
    key: str
    name: str  # its X-Request-Id, which Redis keeps in its record
    id: str  # for an OpenAI call, known only from its answer
    request: dict
    frames: list = field(default_factory=list)  # all that came, with no cleaning up
    completion: dict | None = None  # the text, finish reason and usage of an OpenAI call
    error: str | None = None  # what the client was told, if not in a `done`
    message: str = ""  # the words that came with it
    setbacks: list = field(default_factory=list)
    accepted: bool = False  # it is a streamed call, and its status was 200
    exposed: bool = False  # it was open in a failover, which loses Redis's last writes
    unreplicated: bool = False  # and the promoted replica did not have its request

    @property
    def has_ended(self):
        return bool(self.error or self.completion or self.done)

    @property
    def done(self):
        return next((frame for frame in self.frames[-1:] if frame["type"] == "done"), None)

    @property
    def headers(self):
        return {"X-Request-Id": self.name} | using(self.key)

    def fail(self, error):
        self.error, self.message = error["code"], error["message"]

    def place(self):
        return self.frames[-1]["seq"], zlib.crc32(text_of(self.frames).encode())


def new_stream(kind, seed):
    rng = random.Random(seed)
    prompt = [rng.randrange(3, 259) for _ in range(rng.randrange(2, 60))]
    request = {"prompt": prompt, "seed": seed, "max_tokens": rng.randrange(30, 180)}
    request |= {"model": "tiny", "ignore_eos": True}
    extras = [{}, {"top_p": 0.9}, {"repetition_penalty": 1.3}, {"stop": ["red!", " EN?"]}]
    extra = rng.choice([*extras, {"regex": "[a-zé日 ]{400}"}])
    name = f"chaos-{seed}"
    return Stream(kind, rng.choice(WELL_BEHAVED), name, name, request | extra)


class Clients:
    """`choose_gateway` gives the URL for each new connection."""

    def __init__(self, session, choose_gateway):
        self._session, self._choose_gateway = session, choose_gateway
        self._transports = set()

    def cut(self):
        """Break half of the connections that can be resumed."""
        for transport in list(self._transports)[::2]:
            transport.abort()

    async def follow(self, stream):
        connect = getattr(self, f"_{stream.kind}")
        while True:
            began = time.time()
            with suppress(*BREAKS):
                await connect(stream, self._choose_gateway())
            if stream.kind not in RESUMING and not stream.has_ended:
                stream.error = BROKEN
            if stream.error:
                setback = Setback(stream.error, stream.message, began, time.time())
                stream.setbacks.append(setback)
            if stream.kind in RESUMING and stream.error == "unavailable":
                stream.error = None
            if stream.has_ended:
                return
            await asyncio.sleep(0.05)

    @contextmanager
    def _cuttable(self, response):
        transport = response.connection and response.connection.transport
        self._transports |= {transport} - {None}
        try:
            yield
        finally:
            self._transports.discard(transport)

    async def _socket(self, stream, url):
        command = {"type": "generate", **stream.request}
        if stream.frames:
            after, crc = stream.place()
            command = {"type": "attach", "after": after, "crc": crc}
        async with self._session.ws_connect(f"{url}/v1/ws", headers=stream.headers) as socket:
            await socket.send_json(command | {"id": stream.id})
            with self._cuttable(socket._response):  # aiohttp has no other way to its transport
                async for message in socket:
                    if message.type != aiohttp.WSMsgType.TEXT:
                        return
                    frame = message.json()
                    if "seq" in frame:
                        stream.frames.append(frame)
                    if frame["type"] == "done":
                        # Anything that is sent after it comes before the answer to this.
                        await socket.send_str("{}")
                    elif frame["type"] == "error":
                        if "id" in frame:
                            stream.fail(frame)
                        return

    async def _events(self, stream, url):
        url += "/v1/generations"
        if not stream.frames:
            body = stream.request | {"id": stream.id}
            async with self._session.post(url, json=body, headers=stream.headers) as response:
                if await _was_refused(stream, response):
                    return
        headers = {"Last-Event-ID": "{}-{}".format(*stream.place())} if stream.frames else {}
        headers |= using(stream.key)
        async with self._session.get(f"{url}/{stream.id}/events", headers=headers) as response:
            if not await _was_refused(stream, response):
                with self._cuttable(response):
                    async for data in _data_lines(response):
                        if "seq" in (frame := json.loads(data)):
                            stream.frames.append(frame)

    async def _idempotent(self, stream, url):
        await self._whole(stream, url, {"Idempotency-Key": stream.name})

    async def _whole(self, stream, url, headers=None):
        headers = stream.headers | (headers or {})
        call = self._session.post(f"{url}/v1/completions", json=stream.request, headers=headers)
        async with call as response:
            if not await _was_refused(stream, response):
                _complete(stream, [await response.json()])

    async def _streamed(self, stream, url):
        body = stream.request | {"stream": True, "stream_options": {"include_usage": True}}
        call = self._session.post(f"{url}/v1/completions", json=body, headers=stream.headers)
        async with call as response:
            if await _was_refused(stream, response):
                return
            stream.accepted = True
            chunks = [json.loads(d) async for d in _data_lines(response) if d != "[DONE]"]
        if chunks and "error" in chunks[-1]:
            stream.fail(chunks[-1]["error"])
        else:  # to an SDK, any stream that ends cleanly without an error is a success
            _complete(stream, chunks)


async def _was_refused(stream, response):
    if not response.ok:
        stream.fail((await response.json())["error"])
    return not response.ok


async def _data_lines(response):
    async for line in response.content:
        if line.startswith(b"data: ") and line.endswith(b"\n"):
            yield line[6:-1].decode()


def _complete(stream, chunks):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    stream.id = chunks[-1]["id"]
    stream.completion = {
        "text": "".join(choice["text"] for choice in choices),
        "finish_reasons": [each["finish_reason"] for each in choices if each["finish_reason"]],
        "usage": chunks[-1]["usage"] or {},
    }
