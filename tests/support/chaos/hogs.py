"""Callers that take all they can. Each is a fault that lasts a few seconds, while others go on."""

import asyncio
import re
import secrets
import time
from collections import Counter, defaultdict
from contextlib import suppress

import redis

from tests.support.chaos.clients import BREAKS, BROKEN, STREAM_SECONDS
from tests.support.http import ask
from tests.support.teams import using
from tokenwire.bus import keys

UNSERVED = "unserved"  # a model that is expected, and never comes
HOG_KEYS = """
[hog]
keys = ["hog"]
[hoarder]
keys = ["hoarder"]
[throttled]
keys = ["throttled"]
requests_per_minute = 1
"""
HOGS = ("poll probes", "publish junk", "slow regex", "forced tokens", "score a prompt", "hoard")
HOGS += ("large refusals", "deep queue", "many choices", "long chain")

_SECONDS = 2
_MEGABYTE = 2**20
_LONG_PROMPT = [3 + index % 256 for index in range(1800)]
_JUNK = (b"", b"junk", b"\xff\xfe", b"1-2", b"- {}", b"3-1 token {", b'99999-1 done {"type":"done"')
_JUNK += (b"9" * 5000 + b"-1 token {}",)


class Hogs:
    """`answers` counts what each hog was told. It too gets a whole reply or an explicit error."""

    def __init__(self, session, cluster):
        self.answers, self.problems = defaultdict(Counter), []
        self._session, self._cluster = session, cluster
        self._last_turn = None

    async def strike(self, hog):
        try:
            async with asyncio.timeout(STREAM_SECONDS):
                await getattr(self, "_" + hog.replace(" ", "_"))(hog)
        except TimeoutError:
            self.problems.append(f"{hog}: no end")

    async def _call(self, hog, path, body=None, key="hog", method="POST", **query):
        """The answer and None, or None and the error's code."""
        url = f"{self._cluster.sound_gateway().url}/v1/{path}"
        options = {"json": body, "headers": using(key), "params": {"subject": hog, **query}}
        try:
            async with self._session.request(method, url, **options) as response:
                answer = await response.json()
            error = None if response.ok else answer["error"]["code"]
            is_excused = error == "stream_lost" and self._cluster.has_failed_over
            self._require(hog, f"status 500 ({error})", response.status != 500 or is_excused)
        except BREAKS:
            error = BROKEN
        if method == "POST":
            self.answers[hog][error or "served"] += 1
        if error in (BROKEN, "unavailable"):
            await asyncio.sleep(0.1)
        return (None, error) if error else (answer, None)

    async def _complete(self, hog, **body):
        """The choices, or none. It tries again through an outage, or it would often do nothing."""
        for _ in _while(10):
            answer, error = await self._call(hog, "completions", {"model": "tiny", **body})
            if error not in (BROKEN, "unavailable"):
                break
        return answer["choices"] if answer else []

    def _require(self, hog, problem, holds):
        if not holds:
            self.problems.append(f"{hog}: {problem}")

    async def _delete_all(self, hog, key="hog"):
        while True:
            page, _ = await self._call(hog, "generations", key=key, method="GET")
            if page and not page["data"]:
                return
            for each in page["data"] if page else []:
                await self._call(hog, f"generations/{each['id']}", key=key, method="DELETE")

    async def _poll_probes(self, hog):
        async def poll(path):
            for _ in _while(_SECONDS):
                with suppress(*BREAKS):
                    url = self._cluster.sound_gateway().url + path
                    async with self._session.get(url) as response:
                        self.answers[hog]["served" if response.ok else response.status] += 1
                        self._require(hog, "status 500", response.status != 500)

        await asyncio.gather(*map(poll, ["/ready", "/metrics"] * 5))

    async def _publish_junk(self, hog):
        def publish(client):
            pipeline = client.pipeline(transaction=False)
            for channel in {keys.CHANNEL + "check", *client.pubsub_channels(keys.VERSION + "*")}:
                for junk in _JUNK:
                    pipeline.publish(channel, junk)
            return sum(pipeline.execute())

        for _ in _while(_SECONDS):
            for cell in self._cluster.cells:
                with suppress(redis.RedisError):
                    received = await asyncio.to_thread(publish, cell.redis.client)
                    self.answers[hog]["received"] += received
            await asyncio.sleep(0.1)

    async def _slow_regex(self, hog):
        regex = "[a-z ]*[aeiou][a-z ]{40}~"
        for choice in await self._complete(hog, prompt="Hi", regex=regex, n=16, max_tokens=48):
            self._require(hog, "outside its regex", re.fullmatch("[a-z ]+~?", choice["text"]))

    async def _forced_tokens(self, hog):
        id = secrets.token_hex(8)
        body = {"id": id, "model": "tiny", "prompt": "hi", "regex": "(hello world ){30000}"}
        # The timeout ends it if the stop is lost in an outage.
        await self._call(hog, "generations", body | {"background": True, "timeout": 10})
        await asyncio.sleep(0.5)
        await self._call(hog, f"generations/{id}/stop")
        answer, _ = await self._call(hog, f"generations/{id}", method="GET")
        text = answer["text"] if answer else ""
        self._require(hog, "outside its regex", ("hello world " * 30000).startswith(text))

    async def _score_a_prompt(self, hog):
        body = {"prompt": _LONG_PROMPT, "echo": True, "logprobs": 20, "max_tokens": 1}
        for choice in await self._complete(hog, ignore_eos=True, **body):
            scores = choice["logprobs"]["token_logprobs"]
            self._require(hog, "scores are missing", len(scores) == len(_LONG_PROMPT) + 1)
        await self._delete_all(hog)

    async def _hoard(self, hog):
        """Ever smaller pieces, each until it is refused, so that it gets all that it can."""
        body = {"model": "tiny", "messages": ask("Hi"), "ignore_eos": True, "timeout": 604800}
        for size in (4 * _MEGABYTE, _MEGABYTE // 4, _MEGABYTE // 32):
            piece = body | {"chat_template_kwargs": {"ballast": "x" * size}}
            for _ in _while(20):
                _, error = await self._call(hog, "generations", piece, "hoarder")
                if error == "rate_limited" or (error and await self._is_a_cell_full()):
                    break
        await asyncio.sleep(_SECONDS)
        await self._delete_all(hog, "hoarder")

    async def _is_a_cell_full(self):
        return await asyncio.to_thread(any, (cell.is_full() for cell in self._cluster.cells))

    async def _large_refusals(self, hog):
        body = {"model": "tiny", "messages": ask("Hi"), "max_tokens": 1}
        await self._call(hog, "generations", body, "throttled")  # which uses up its rate
        body["chat_template_kwargs"] = {"ballast": "x" * (8 * _MEGABYTE - 1000)}
        for _ in _while(_SECONDS):
            await self._call(hog, "generations", body, "throttled")
        await self._delete_all(hog, "throttled")

    async def _deep_queue(self, hog):
        """What it adds stays, so the queue grows throughout a run."""

        async def add():
            body = {"model": UNSERVED, "prompt": "Hi", "background": True}
            for _ in zip(range(100), _while(_SECONDS), strict=False):
                await self._call(hog, "generations", body)

        await asyncio.gather(*(add() for _ in range(4)))

    async def _many_choices(self, hog):
        choices = await self._complete(hog, prompt="word " * 360, n=100, max_tokens=1)
        ended = [choice for choice in choices if choice["finish_reason"]]
        self._require(hog, "choices are missing", not choices or len(ended) == 100)

    async def _long_chain(self, hog):
        """The one chain grows throughout a run, unless a failover loses its last turn."""
        body = {"model": "tiny", "input": "word " * 200, "truncation": "auto"}
        for _ in _while(_SECONDS):
            turn = body | {"max_output_tokens": 1, "previous_response_id": self._last_turn}
            answer, error = await self._call(hog, "responses", turn)
            if answer or "not_found" in error:
                self._last_turn = answer and answer["id"]


def _while(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield
