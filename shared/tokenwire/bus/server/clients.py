"""Run scripts by name, such as "lifecycle/stop". Each gets its keyword arguments as `args`."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import redis
from pydantic_core import to_json

from tokenwire.bus import keys
from tokenwire.bus.server.connection import connect, connect_async, database_of
from tokenwire.bus.server.failures import RedisUnavailable, answer
from tokenwire.bus.server.primary import TIMEOUT
from tokenwire.bus.server.scripts import Script
from tokenwire.bus.server.stalls import Stalls
from tokenwire.errors import unavailable
from tokenwire.settings import GatewaySettings

SHORT_OF_CPU = "this gateway is short of CPU"

_script = cache(Script)


@contextmanager
def _located(script: Script) -> Iterator[None]:
    try:
        yield
    except redis.ResponseError as error:
        error.args = (script.locate(str(error)),)
        raise


class BlockingClient:
    """A worker's way to Redis."""

    def __init__(self, url: str) -> None:
        self.redis = connect(url)
        self.large_answers = threading.Lock()  # one at a time, to spare Redis's buffers
        self._database = database_of(url)
        self._loaded = cache(lambda script: self.redis.register_script(script.text))

    def script(self, name: str) -> Script:
        return _script(name, self._database)

    def run(self, name: str, /, *texts: str, **arguments: Any) -> Any:
        """`texts` are further ARGV."""
        with _located(script := self.script(name)):
            return self._loaded(script)(args=[to_json(arguments), *texts])

    def run_each(self, name: str, calls: list[dict[str, Any]]) -> list[Any]:
        """In one round trip."""
        with _located(script := self.script(name)), self.redis.pipeline(False) as pipeline:
            for arguments in calls:
                self._loaded(script)(args=[to_json(arguments)], client=pipeline)
            return list(pipeline.execute())


class AsyncClient:
    """A gateway's way to Redis. Any failure comes out as `RedisUnavailable`."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.redis = connect_async(settings.redis)
        self.stalls = Stalls()
        self._upkeep = connect_async(settings.redis)
        self._database = database_of(settings.redis)
        self._loaded = cache(lambda script: self.redis.register_script(script.text))
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, name: str, /, *texts: Any, upkeep: bool = False, **arguments: Any) -> Any:
        """`texts` are further ARGV. An `upkeep` call never waits behind readers."""
        script, stalled = _script(name, self._database), self.stalls.seconds()

        async def call() -> Any:
            with _located(script):
                client = self._upkeep if upkeep else self.redis
                return await self._loaded(script)(args=[to_json(arguments), *texts], client=client)

        try:
            return await answer(call())
        except RedisUnavailable as error:
            if isinstance(error.cause, redis.TimeoutError) and self.has_stalled(stalled):
                error.message = unavailable(SHORT_OF_CPU).message
            raise

    def has_stalled(self, since: float) -> bool:
        """Whether a wait was our own doing. `since` is an earlier reading of `stalls`."""
        return self.stalls.seconds() - since > TIMEOUT / 2

    def turn_of(self, address: str) -> asyncio.Lock:
        """A key's large calls go one at a time, so that they can't fill Redis's buffers."""
        return self._turns.setdefault(keys.tenant_of(address), asyncio.Lock())

    async def close(self) -> None:
        self.stalls.close()
        await self.redis.aclose()
        await self._upkeep.aclose()
