"""One cell, as a gateway sees it."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine

from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.messages import WorkerInfo
from tokenwire.bus.placement.workers import Load
from tokenwire.bus.server.failures import Outage, RedisUnavailable, carrying_on, is_unreachable
from tokenwire.bus.tasks.queues import TaskSender, celery_app
from tokenwire.settings import GatewaySettings
from tokenwire.settings.redis_url import RedisUrl
from tokenwire_gateway.streams.relay import Relay
from tokenwire_gateway.streams.stops import Stops

Loop = Coroutine[None, None, None]

SWEEP_INTERVAL = 0.2
_WORKERS_PER_SWEEP = 32  # a larger cell is read less often than it is swept

log = logging.getLogger(__name__)


class Cell:
    """Knows one Redis's workers, sends them tasks, and sweeps up after those that are lost."""

    def __init__(self, settings: GatewaySettings, url: str) -> None:
        own = settings.model_copy(update={"redis_url": url})
        self.name = RedisUrl.parse(url).name
        self.bus = GatewayBus(own)
        self.reports = GatewayBus(own)  # so that no report or webhook holds up a stream
        self._celery = celery_app(url)
        self._sender = TaskSender(self._celery)
        self.send = self._sender.send
        self.stops = Stops(self.bus)
        self.relay = Relay(self.bus, self.send, url)
        self.workers: list[WorkerInfo] = []
        # The rest is kept only while there are other cells to turn to.
        self._is_alone = len(settings.redis_urls) == 1
        self.is_up, self.is_retired = True, False
        self.loads: dict[str, Load] = {}  # by lane
        self.has_served: set[str] = set()  # models, since this gateway started
        self.missed: deque[Callable[[], Awaitable[object]]] = deque(maxlen=10_000)  # while down

    def loops(self) -> list[Loop]:
        own = [self.sweep_forever(), self._follow_forever(), self.stops.review_forever()]
        return [*own, self.relay.listen_forever(), self.relay.watch_forever(), self._catch_up()]

    async def read(self) -> None:
        try:
            self.workers, self.loads, self.is_retired = await self.bus.workers(not self._is_alone)
        except RedisUnavailable as failure:
            self._count_as_down(failure)
            raise
        self.has_served.update(worker.model for worker in self.workers)
        if not self.is_up:
            log.info("the cell %s is back", self.name)
        self.is_up = True

    def note(self, failure: RedisUnavailable) -> None:
        if is_unreachable(failure.cause):
            self._count_as_down(failure)

    def _count_as_down(self, failure: RedisUnavailable) -> None:
        """Until it can be read again, no call waits for it."""
        if self._is_alone:
            return
        if self.is_up:
            log.warning("the cell %s is down: %s", self.name, failure.reason)
        self.is_up = False
        for worker in self.workers:
            worker.alive = False

    async def sweep_forever(self) -> None:
        """Place again what lost its worker or its task, make room, and end what timed out."""
        outage = Outage("the sweep")
        while True:
            with carrying_on("the sweep"), outage:
                self.send(await self.bus.sweep())
            await asyncio.sleep(SWEEP_INTERVAL)

    async def _follow_forever(self) -> None:
        while True:
            with carrying_on("reading the workers"):
                await self.read()
            await asyncio.sleep(SWEEP_INTERVAL * (1 + len(self.workers) // _WORKERS_PER_SWEEP))

    async def _catch_up(self) -> None:
        while not self._is_alone:
            while self.is_up and self.missed:
                action = self.missed.popleft()
                with carrying_on("catching up with a cell"):
                    try:
                        await action()
                    except RedisUnavailable as failure:
                        self.note(failure)
                if not self.is_up:  # again
                    self.missed.append(action)
            await asyncio.sleep(SWEEP_INTERVAL)

    async def close(self) -> None:
        self._sender.close()
        self._celery.close()
        await self.bus.close()
        await self.reports.close()
