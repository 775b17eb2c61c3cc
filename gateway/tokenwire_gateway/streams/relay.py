"""The gateway's one pub/sub connection, and the watch that it keeps for its viewers."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import redis
from pydantic_core import from_json
from redis.asyncio.connection import AbstractConnection

from tokenwire.bus import keys
from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.log.entries import Entry
from tokenwire.bus.messages import WATCH_MS, Task
from tokenwire.bus.server.connection import connect_async, database_of, subscriber
from tokenwire.bus.server.failures import (
    FAILURES,
    Outage,
    RedisUnavailable,
    answer,
    carrying_on,
    report,
)
from tokenwire.bus.server.primary import TIMEOUT
from tokenwire_gateway.streams.shared_reading import SharedReading
from tokenwire_gateway.streams.viewer import Viewer

_WATCH_INTERVAL = WATCH_MS / 1000 / 4  # a watch is renewed four times in its life
_WATCH_BATCH = 50  # a longer script would hold up the workers' appends
_PING_INTERVAL = 1.0
_RECONNECT_INTERVAL = 0.1
_PROBE_REST = 0.05
# What these must hold. A viewer checks any other event against the hash in its stamp.
_FIELDS = {
    "draft": {"id", "text", "token_ids", "token_offset"},
    "done": {"id", "seq", "finish_reason", "usage"},
}
# With no flags, Redis runs this only where it would run create.lua: on a primary that has room.
_PROBE = "#!lua\nreturn redis.call('PUBLISH', ARGV[1], '')"

log = logging.getLogger(__name__)


class Relay:
    """Hands each published event to its viewers, and tells the bus what is being watched."""

    def __init__(self, bus: GatewayBus, send: Callable[[list[Task]], None], redis_url: str) -> None:
        self._bus = bus
        self._send = send
        self._redis_url = redis_url
        self._prefix = keys.channels(database_of(redis_url))
        self._prober = connect_async(redis_url)
        self._probe = SharedReading(
            lambda: answer(self._prober.eval(_PROBE, 0, self._prefix + "probe")), _PROBE_REST
        )
        self._connecting = Outage("the relay")
        self._viewers: dict[str, set[Viewer]] = {}  # by channel
        self._subscribed: set[str] = set()
        self._changed: set[str] = set()  # channels that may need subscribing or unsubscribing
        self._wake = asyncio.Event()
        self._received_since_ping = False

    def add(self, viewer: Viewer) -> None:
        channel = self._prefix + viewer.address
        self._viewers.setdefault(channel, set()).add(viewer)
        if channel in self._subscribed:
            viewer.mark_stale()
        else:
            self._mark_changed(channel)

    def remove(self, viewer: Viewer) -> None:
        channel = self._prefix + viewer.address
        viewers = self._viewers.get(channel, set())
        viewers.discard(viewer)
        if not viewers:
            self._viewers.pop(channel, None)
            self._mark_changed(channel)

    def _mark_changed(self, channel: str) -> None:
        self._changed.add(channel)
        self._wake.set()

    async def check(self) -> None:
        """Raise `RedisUnavailable` unless a new generation could be accepted and relayed."""
        await self._probe()
        if isinstance(self._connecting.error, redis.ResponseError):
            raise RedisUnavailable(self._connecting.error)

    async def has_room(self) -> bool:
        try:
            await self.check()
        except RedisUnavailable as error:
            return not isinstance(error.cause, redis.OutOfMemoryError)
        return True

    async def listen_forever(self) -> None:
        # redis-py's PubSub would reconnect without a word, and viewers must know of a gap.
        async with self._prober:
            while True:
                with carrying_on("the relay"):
                    await self._listen_until_lost()
                for viewers in self._viewers.values():
                    for viewer in viewers:
                        viewer.mark_stale()
                await asyncio.sleep(_RECONNECT_INTERVAL)

    async def _listen_until_lost(self) -> None:
        connection = subscriber(self._redis_url)
        self._subscribed, self._changed = set(), set(self._viewers)
        try:
            with self._connecting:
                async with asyncio.timeout(2 * TIMEOUT):
                    await self._connect(connection)
            if not self._connecting.error:
                await self._listen(connection)
        finally:
            await connection.disconnect(nowait=True)

    async def _connect(self, connection: AbstractConnection) -> None:
        """A subscription is tried at once, so that a refusal is known before a viewer meets it."""
        await connection.connect()
        for command in ("SUBSCRIBE", "UNSUBSCRIBE"):
            await connection.send_command(command, self._prefix + "check")
            while (await connection.read_response(disable_decoding=True))[0] == b"message":
                pass  # anybody may publish there

    async def _listen(self, connection: AbstractConnection) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._receive(connection))
                group.create_task(self._subscribe(connection))
        except* redis.ResponseError as refusals:
            report(refusals.exceptions[0], "the relay")
        except* FAILURES:
            pass  # if it lasts, connecting again will say so

    async def _receive(self, connection: AbstractConnection) -> None:
        while True:
            message = await connection.read_response(disable_decoding=True)
            self._received_since_ping = True
            if message[0] == b"message":
                viewers = self._viewers.get(message[1].decode())
                if viewers and (entry := _entry_in(message[2])):
                    for viewer in viewers:
                        viewer.offer(entry)
            elif message[0] == b"subscribe":
                # From here on nothing is missed; what came before is in the log.
                for viewer in self._viewers.get(message[1].decode(), ()):
                    viewer.mark_stale()

    async def _subscribe(self, connection: AbstractConnection) -> None:
        """Keep the subscriptions equal to the channels that have viewers, and the line alive."""
        clock = asyncio.get_running_loop().time
        pinged_at = alive_at = clock()
        while True:
            self._wake.clear()
            commands = self._take_changes()
            if clock() - pinged_at >= _PING_INTERVAL:
                pinged_at = clock()
                if self._received_since_ping:
                    alive_at = pinged_at
                self._received_since_ping = False
                commands.append(("PING",))
            if pinged_at - alive_at > 2 * TIMEOUT or not connection.is_connected:
                raise ConnectionError("the pub/sub connection has gone silent")
            for command in commands:
                async with asyncio.timeout(TIMEOUT):
                    await connection.send_command(*command)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PING_INTERVAL):
                    await self._wake.wait()

    def _take_changes(self) -> list[tuple[str, ...]]:
        """The commands that bring the subscriptions up to date. They count as sent."""
        watched = {channel for channel in self._changed if channel in self._viewers}
        subscribe = watched - self._subscribed
        unsubscribe = (self._changed - watched) & self._subscribed
        self._changed = set()
        self._subscribed |= subscribe
        self._subscribed -= unsubscribe
        commands: list[tuple[str, ...]] = []
        if subscribe:
            commands.append(("SUBSCRIBE", *subscribe))
        if unsubscribe:
            commands.append(("UNSUBSCRIBE", *unsubscribe))
        return commands

    async def watch_forever(self) -> None:
        """Tell the bus, over and over, which generations somebody is watching."""
        clock = asyncio.get_running_loop().time
        while True:
            channels, began = list(self._viewers), clock()
            # In one burst, the batches would delay the tokens. If each waited for the one before,
            # a slow Redis would make the round outlast the watch.
            async with asyncio.TaskGroup() as group:
                for start in range(0, len(channels), _WATCH_BATCH):
                    delay = _WATCH_INTERVAL * start / len(channels)
                    group.create_task(self._watch(channels[start : start + _WATCH_BATCH], delay))
            await asyncio.sleep(began + _WATCH_INTERVAL - clock())

    async def _watch(self, channels: list[str], delay: float) -> None:
        await asyncio.sleep(delay)
        with carrying_on("watching"):
            await self._renew([channel for channel in channels if channel in self._viewers])

    async def _renew(self, channels: list[str]) -> None:
        try:
            tasks, reports = await self._bus.watch([c.removeprefix(self._prefix) for c in channels])
        except RedisUnavailable as failure:
            report(failure.cause, "watching")
            # The script may have failed on one record, which must not cost the rest their watch.
            if len(channels) > 1 and ".lua:" in failure.reason:
                await asyncio.gather(*(self._watch([channel], 0) for channel in channels))
                return
            for channel in channels:
                for viewer in self._viewers.get(channel, ()):
                    viewer.report_failure(failure)
            return
        self._send(tasks)
        for channel, progress in zip(channels, reports, strict=True):
            for viewer in self._viewers.get(channel, ()):
                viewer.report(progress)


@cache
def _warn_of_junk() -> None:
    log.warning("something else publishes on a generation's channel; its messages are dropped")


def _entry_in(message: bytes) -> Entry | None:
    """None for what no worker or script would publish. If it stood for an event, the log has it."""
    try:
        entry = Entry.parse(message.decode())
        event, needed = entry.event, _FIELDS.get(entry.event.type)
        if needed and ("\n" in event or "\r" in event or not needed <= {**from_json(event)}.keys()):
            raise ValueError
        return entry
    except (ValueError, TypeError):
        _warn_of_junk()
        return None
