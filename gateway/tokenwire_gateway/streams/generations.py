"""Start, stop, read and watch generations. Every route is a translation of these."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from pydantic_core import to_json

from tokenwire.bus import keys
from tokenwire.bus.accounts.lists import Page
from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.lifecycle.watch import Progress
from tokenwire.bus.log.entries import Entry
from tokenwire.bus.messages import Unwatched
from tokenwire.bus.server.failures import RedisUnavailable
from tokenwire.deltas import Parts
from tokenwire.errors import TokenwireError
from tokenwire.jobs import Job
from tokenwire.protocol import ID_PATTERN, Event, Usage
from tokenwire.request import ContinueFrom, Request
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.streams import origins
from tokenwire_gateway.streams.digest import digest_of
from tokenwire_gateway.streams.events import parsed
from tokenwire_gateway.streams.fairness import place_for
from tokenwire_gateway.streams.pool import Pool
from tokenwire_gateway.streams.readable import readable
from tokenwire_gateway.streams.relay import Relay
from tokenwire_gateway.streams.reply import failure_of
from tokenwire_gateway.streams.resume import find_place
from tokenwire_gateway.streams.stops import Stops
from tokenwire_gateway.streams.viewer import Viewer

ROUTE_DATA = "note"  # the record's field for it
_RECORD_FIELDS = ("state", "seq", "model", "worker", "finish_reason", "chat", "metadata")
_COUNT_SECONDS = 60  # how long a count may wait for a worker
_SEED_STEP = 0x9E3779B97F4A7C15  # so that the choices of seeds 1 and 2 have none in common


class Accepted(NamedTuple):
    model: str


class RouteOptions(NamedTuple):
    """What a route asks to have kept with a generation."""

    data: str | None = None  # for its own use
    store: bool = True  # if not, it is never listed, and can't be read by its id once it has ended
    conversation: int = 0  # how many of its last messages a later turn may begin with
    webhook: str | None = None  # the kind of a second webhook that announces its end


class Reply(NamedTuple):
    record: dict[str, str]
    parts: Parts
    done: Event | None


class Generations:
    """The gateway's one way to the generations in Redis, each under its owner."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.drain_expired = asyncio.Event()  # the gateway is leaving, and has waited long enough
        self.bus = GatewayBus(settings)
        self.stops = Stops(self.bus)
        self.pool = Pool(self.bus, settings.redis)
        self.relay = Relay(self.bus, self.pool.send, settings.redis)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loops = (
            self.pool.sweep_forever,
            self.relay.listen_forever,
            self.relay.watch_forever,
            self.stops.review_forever,
        )
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop()) for loop in loops]
            yield
            for task in tasks:
                task.cancel()
        self.pool.close()
        await self.bus.close()

    async def start(
        self,
        caller: Caller,
        id: str,
        requests: Sequence[Request],
        unwatched: Unwatched,
        options: RouteOptions = RouteOptions(),
        job: Job = "generate",
    ) -> Accepted | None:
        """Accept all `requests` or none. None if they were accepted under this id before."""
        caller.check_generation(None)
        addresses = [_address(caller, member) for member in member_ids(id, len(requests))]
        first = requests[0]
        wanted, digest = await self.model_for(caller, first.model), await digest_of(requests)
        fields, seed = _record_fields(first, options), first.seed
        try:
            if first.continue_from and job == "generate":
                earlier, inherited = await self._origin(caller, first.continue_from, first)
                fields, wanted = fields | inherited, wanted or earlier["model"]
                seed = int(earlier["seed"]) if seed is None else seed
            model = await self.pool.resolve(wanted)
            requests = await readable(requests, model, self.pool.reads_images(model))
        except RedisUnavailable:
            raise
        except TokenwireError:
            # A retry still finds its generation when the pool has changed, or its origin has gone.
            if (await self.bus.record(addresses[0], "digest")).get("digest") != digest:
                raise
        else:
            seeded = dict(
                zip(addresses, _seeded(caller.permit(requests, model), seed), strict=True)
            )
            group = _address(caller, id) if len(requests) > 1 else None
            account = caller.account_for(first, job, options.webhook)
            tasks = await self.bus.create(
                model, seeded, digest, unwatched, group, fields, account, options.conversation, job
            )
            if tasks is not None:
                self.pool.send(tasks)
                return Accepted(model)
        for address in addresses:
            await self._readmit(caller, address)
        return None

    async def model_for(self, caller: Caller, name: str | None) -> str | None:
        """The served name for what a caller wrote, if the caller may use that model."""
        return caller.choose_model(await self.pool.served_name(name))

    async def _origin(
        self, caller: Caller, place: ContinueFrom, request: Request
    ) -> tuple[dict[str, str], dict[str, str]]:
        """The earlier reply's record, and what the new one's takes over."""
        try:
            record, log = await self.read(caller, place.id, *origins.FIELDS)
        except TokenwireError as error:
            first = member_ids(place.id, 2)[0]
            address = keys.address(caller.owner, first)
            if error.code == "not_found" and await self.bus.record(address, "state"):
                message = f"{place.id} has several choices; continue one of them, such as {first}"
                error = TokenwireError("not_found", message)
            error.param = "continue_from"
            raise error from None
        return record, await origins.inherit(place, record, log, request.wants_logprobs)

    async def count_tokens(self, caller: Caller, request: Request) -> int:
        """The length of a request's prompt, as a worker tokenises it."""
        id = f"count_{secrets.token_hex(16)}"
        counting = request.model_copy(update={"timeout": _COUNT_SECONDS})
        await self.start(caller, id, [counting], "stop", RouteOptions(store=False), "count")
        try:
            with self.view(caller, id) as viewer:
                frames = [frame async for ready in viewer for frame in ready]
        finally:
            await self.discard(caller, id)
        done: Event = json.loads(frames[-1])
        if "error" in done:
            raise failure_of(done, {})
        return done["usage"]["prompt_tokens"]

    async def stop(self, caller: Caller, id: str) -> str:
        state = await self.stops.apply(self.bus.stop, _address(caller, id))
        if state is None:
            raise _not_found(id)
        return state

    async def end_thinking(self, caller: Caller, id: str) -> str:
        state = await self.bus.end_thinking(_address(caller, id))
        if state is None:
            raise _not_found(id)
        return state

    async def abandon(self, caller: Caller, id: str, error: TokenwireError) -> None:
        """End as a failure what nobody asked to stop, but can't be delivered."""
        fail = partial(self.bus.fail, error=error)
        await self.stops.apply(fail, keys.address(caller.owner, id))

    async def discard(self, caller: Caller, id: str) -> None:
        """Erase what was not to be stored. If Redis is away, it expires unread."""
        with suppress(RedisUnavailable):
            await self._erase(keys.address(caller.owner, id))

    async def delete(self, caller: Caller, id: str) -> None:
        caller.check_generation(None)
        if not await self._erase(_address(caller, id)):
            raise _not_found(id)

    async def _erase(self, address: str) -> bool:
        return await self.stops.apply(self.bus.erase, address, deletes=True)

    async def list(
        self,
        caller: Caller,
        chat: str | None = None,
        state: str | None = None,
        limit: int = 20,
        after: str | None = None,
    ) -> Page:
        caller.check_generation(None)
        return await self.bus.listed(caller.owner, chat, state, limit, after)

    async def exists(self, caller: Caller, id: str) -> bool:
        """Whether the id is taken, be it by one that can't be read."""
        return bool(await self.bus.record(_address(caller, id), "state"))

    async def record(self, caller: Caller, id: str, *fields: str) -> dict[str, str]:
        """Those of `fields` that its record has, and its `state`."""
        record = await self.bus.record(_address(caller, id), "state", "unstored", *fields)
        if not record or ("unstored" in record and record["state"] == "done"):
            raise _not_found(id)
        return record

    async def read(
        self, caller: Caller, id: str, *extra: str
    ) -> tuple[dict[str, str], Sequence[Entry]]:
        """The record and the log up to the same moment."""
        record = await self.record(caller, id, *_RECORD_FIELDS, *Usage.__annotations__, *extra)
        async with place_for("page"):
            log = await self.bus.log(_address(caller, id), int(record["seq"]))
        if not log:
            raise _not_found(id)
        if len(log) != int(record["seq"]) + 1:
            raise TokenwireError("stream_lost", f"Redis no longer holds the whole log of {id}")
        return record, log

    async def reply(self, caller: Caller, id: str, *extra: str) -> Reply:
        """The record, and the log folded into text, reasoning and tool calls."""
        record, log = await self.read(caller, id, *extra)
        parts = Parts()
        async for event in parsed(e.event for e in log if e.event.type != "prompt_scores"):
            parts.add(event)
        return Reply(record, parts, event if event["type"] == "done" else None)

    async def attach(
        self, caller: Caller, id: str, after: int = -1, crc: int | None = None
    ) -> tuple[Progress, Entry | None]:
        """Check a reader's place and unpause. Returns the state, and the entry to go on after."""
        address = _address(caller, id)
        await self.record(caller, id)
        last = await find_place(self.bus, address, after, crc)
        return await self._readmit(caller, address), last

    async def _readmit(self, caller: Caller, address: str) -> Progress:
        tasks, progress = await self.bus.readmit(address, caller.account)
        self.pool.send(tasks)
        if progress.state == "missing":
            raise _not_found(keys.id_of(address))
        return progress

    @contextmanager
    def view(self, caller: Caller, id: str, after: Entry | None = None) -> Iterator[Viewer]:
        """Watch a generation for as long as the block lasts."""
        viewer = Viewer(self.bus, _address(caller, id), after, self.settings.outage_timeout)
        if after is None or after.event.type != "done":
            self.relay.add(viewer)
        try:
            yield viewer
        finally:
            self.relay.remove(viewer)


def member_ids(id: str, count: int) -> list[str]:
    """The generations that a call with `count` choices fans out into."""
    return [id] if count == 1 else [f"{id}-{index}" for index in range(count)]


def _address(caller: Caller, id: str) -> str:
    caller.check_generation(id)
    if not re.fullmatch(ID_PATTERN, id):
        raise _not_found(id)
    return keys.address(caller.owner, id)


def _not_found(id: str) -> TokenwireError:
    return TokenwireError("not_found", f"no generation has the id {id[:80]!r}, or it has expired")


def _seeded(requests: Sequence[Request], seed: int | None) -> Iterator[Request]:
    """Fixed now, so that a reply goes on the same way on whichever worker continues it."""
    seed = secrets.randbits(63) if seed is None else seed
    for index, request in enumerate(requests):
        yield request.model_copy(update={"seed": (seed + index * _SEED_STEP) % 2**64})


def _record_fields(request: Request, options: RouteOptions) -> dict[str, str]:
    fields = {
        ROUTE_DATA: options.data,
        "chat": request.chat,
        "metadata": None if request.metadata is None else to_json(request.metadata).decode(),
        "unstored": None if options.store else "1",
    }
    return {name: value for name, value in fields.items() if value is not None}
