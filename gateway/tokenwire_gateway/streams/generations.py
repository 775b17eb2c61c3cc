"""Start, stop, read and watch generations. Every route is a translation of these."""

import asyncio
import hashlib
import json
import re
import secrets
import zlib
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from tokenwire.bus import keys
from tokenwire.bus.gateway import GatewayBus, Progress, RedisUnavailable
from tokenwire.bus.messages import Entry, Unwatched
from tokenwire.errors import TokenwireError
from tokenwire.protocol import ID_PATTERN, Usage, is_done
from tokenwire.request import Request
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.streams.pool import Pool
from tokenwire_gateway.streams.relay import Relay
from tokenwire_gateway.streams.viewer import Viewer

_RECORD_FIELDS = ("state", "seq", "model", "worker", "finish_reason", *Usage.__annotations__)
_SEED_STEP = 0x9E3779B97F4A7C15  # so that the choices of seeds 1 and 2 have none in common


class Generations:
    """The gateway's one way to the generations in Redis, each under its owner."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.drain_expired = asyncio.Event()  # the gateway is leaving, and has waited long enough
        self._bus = GatewayBus(settings)
        self.pool = Pool(self._bus, settings.redis)
        self._relay = Relay(self._bus, self.pool, settings.redis)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loops = (self.pool.sweep_forever, self._relay.listen_forever, self._relay.watch_forever)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop()) for loop in loops]
            yield
            for task in tasks:
                task.cancel()
        self.pool.close()
        await self._bus.close()

    async def start(
        self,
        caller: Caller,
        id: str,
        requests: Sequence[Request],
        unwatched: Unwatched,
        metadata: str | None = None,
    ) -> bool:
        """Accept all `requests` or none. False if they were accepted under this id before.

        `metadata` is stored with the record, for the route's own use.
        """
        addresses = [_address(caller, member) for member in member_ids(id, len(requests))]
        first = requests[0]
        digest = _digest(first)
        try:
            model = await self.pool.resolve(first.model)
        except RedisUnavailable:
            raise
        except TokenwireError:
            # A retry still finds its generation when the pool has changed since.
            if await self._field(addresses[0], "digest") != digest:
                raise
            return False
        # Fixed now, so that the reply goes on the same way on whichever worker continues it.
        seed = secrets.randbits(63) if first.seed is None else first.seed
        seeded = {
            address: request.model_copy(update={"seed": (seed + index * _SEED_STEP) % 2**64})
            for index, (address, request) in enumerate(zip(addresses, requests, strict=True))
        }
        group = _address(caller, id) if len(requests) > 1 else None
        fields = {"note": metadata} if metadata else {}
        tasks = await self._bus.create(model, seeded, digest, unwatched, group, fields)
        self.pool.send(tasks or [])
        return tasks is not None

    async def _field(self, address: str, name: str) -> str | None:
        return (await self._bus.record(address, name)).get(name)

    async def stop(self, caller: Caller, id: str) -> str:
        state = await self._bus.stop(_address(caller, id))
        if state is None:
            raise _not_found(id)
        return state

    async def read(
        self, caller: Caller, id: str, *extra: str
    ) -> tuple[dict[str, str], list[Entry]]:
        """The record and the log up to the same moment."""
        address = _address(caller, id)
        record = await self._bus.record(address, *_RECORD_FIELDS, *extra)
        log = await self._bus.log(address, int(record["seq"])) if record else []
        if not log:
            raise _not_found(id)
        return record, log

    async def attach(
        self, caller: Caller, id: str, after: int = -1, crc: int | None = None
    ) -> tuple[Progress, Entry | None]:
        """Check a reader's place and unpause. Returns the state, and the entry to go on after."""
        address = _address(caller, id)
        if not await self._field(address, "state"):
            raise _not_found(id)
        if crc is None:
            seen = await self._bus.page(address, after, after) if after >= 0 else []
        else:
            seen = await self._bus.log(address, after)
        last = seen[-1] if seen else None
        reached = (last.seq if last else -1) == after
        if not reached or (crc is not None and crc != _text_crc(seen)):
            message = f"the log of {id} doesn't hold what you received up to seq {after}"
            raise TokenwireError("stream_lost", message)
        tasks, progress = await self._bus.readmit(address)
        self.pool.send(tasks)
        if progress.state == "missing":
            raise _not_found(id)
        return progress, last

    @contextmanager
    def view(self, caller: Caller, id: str, after: Entry | None = None) -> Iterator[Viewer]:
        """Watch a generation for as long as the block lasts."""
        viewer = Viewer(self._bus, _address(caller, id), after, self.settings.outage_timeout)
        if after is None or not is_done(after.event):
            self._relay.add(viewer)
        try:
            yield viewer
        finally:
            self._relay.remove(viewer)


def member_ids(id: str, count: int) -> list[str]:
    """The generations that a call with `count` choices fans out into."""
    return [id] if count == 1 else [f"{id}-{index}" for index in range(count)]


def _address(caller: Caller, id: str) -> str:
    if not re.fullmatch(ID_PATTERN, id):
        raise _not_found(id)
    return keys.address(caller.owner, id)


def _not_found(id: str) -> TokenwireError:
    return TokenwireError("not_found", f"no generation has the id {id[:80]!r}, or it has expired")


def _digest(request: Request) -> str:
    as_sent = request.model_dump(exclude_unset=True, exclude={"id"})
    return hashlib.sha256(json.dumps(as_sent, sort_keys=True).encode()).hexdigest()


def _text_crc(entries: list[Entry]) -> int:
    return zlib.crc32("".join(json.loads(e.event).get("text", "") for e in entries).encode())
