"""Start, stop, read and watch generations. Every route is a translation of these."""

import asyncio
import json
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from pydantic_core import to_json

from tokenwire.bus import keys
from tokenwire.bus.accounts.lists import Page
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
from tokenwire_gateway.streams.cells import merging
from tokenwire_gateway.streams.cells.admission import Admission, Work
from tokenwire_gateway.streams.cells.cell import Cell
from tokenwire_gateway.streams.cells.directory import Cells
from tokenwire_gateway.streams.digest import digest_of
from tokenwire_gateway.streams.events import parsed
from tokenwire_gateway.streams.fairness import place_for
from tokenwire_gateway.streams.pool import Pool
from tokenwire_gateway.streams.readable import readable
from tokenwire_gateway.streams.reply import failure_of
from tokenwire_gateway.streams.resume import find_place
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
    fresh: bool = False  # the route made its id up, so no earlier call can have had it


class Reply(NamedTuple):
    record: dict[str, str]
    parts: Parts
    done: Event | None


class Generations:
    """The gateway's one way to the generations in Redis, each under its owner."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.drain_expired = asyncio.Event()  # the gateway is leaving, and has waited long enough
        self.cells = Cells(settings)
        self.admission = Admission(settings, self.cells)
        self.pool = Pool(self.cells, settings.expected_models)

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
            if (await self._peek(addresses[0], "digest")).get("digest") != digest:
                raise
            self.cells.remember(addresses, self.cells.place_of(addresses[0]))
        else:
            seeded = dict(
                zip(addresses, _seeded(caller.permit(requests, model), seed), strict=True)
            )
            group = _address(caller, id) if len(requests) > 1 else None
            account = caller.account_for(first, job, options.webhook)
            work = Work(model, job, addresses, account, requests[0], not options.fresh)
            terms = (model, seeded, digest, unwatched, group, fields)
            if await self.admission.accept(
                work, lambda bus, account: bus.create(*terms, account, options.conversation, job)
            ):
                return Accepted(model)
        for address in addresses:
            await self._readmit(self.cells.place_of(address), caller, address)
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
            if error.code == "not_found" and await self._peek(address, "state"):
                message = f"{place.id} has several choices; continue one of them, such as {first}"
                error = TokenwireError("not_found", message)
            error.param = "continue_from"
            raise error from None
        return record, await origins.inherit(place, record, log, request.wants_logprobs)

    async def count_tokens(self, caller: Caller, request: Request) -> int:
        """The length of a request's prompt, as a worker tokenises it."""
        id = f"count_{secrets.token_hex(16)}"
        counting = request.model_copy(update={"timeout": _COUNT_SECONDS})
        options = RouteOptions(store=False, fresh=True)
        await self.start(caller, id, [counting], "stop", options, "count")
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
        address = _address(caller, id)
        state = await self.cells.everywhere(address, lambda cell: cell.stops.stop(address))
        if state is None:
            raise _not_found(id)
        return state

    async def end_thinking(self, caller: Caller, id: str) -> str:
        address = _address(caller, id)
        state = await (await self._find(address))[0].bus.end_thinking(address)
        if state is None:
            raise _not_found(id)
        return state

    async def abandon(self, caller: Caller, id: str, error: TokenwireError) -> None:
        """End as a failure what nobody asked to stop, but can't be delivered."""
        address = keys.address(caller.owner, id)
        await self.cells.everywhere(address, lambda cell: cell.stops.fail(address, error))

    async def discard(self, caller: Caller, id: str) -> None:
        """Erase what was not to be stored. If Redis is away, it expires unread."""
        address = keys.address(caller.owner, id)
        with suppress(TokenwireError):
            for cell in await self.cells.last_seen(address):
                await cell.stops.erase(address)

    async def delete(self, caller: Caller, id: str) -> None:
        caller.check_generation(None)
        address = _address(caller, id)
        # A missed stop is made up for when the id is next asked for, but a missed delete is not.
        if not await self.cells.everywhere(
            address, lambda cell: cell.stops.erase(address), must_reach_all=True
        ):
            raise _not_found(id)

    async def list(
        self,
        caller: Caller,
        chat: str | None = None,
        state: str | None = None,
        limit: int = 20,
        after: str | None = None,
        needs: Literal["all", "latest", "any"] = "all",
    ) -> Page:
        """`needs` is what must not be missing, if part of the pool can't be reached."""
        caller.check_generation(None)
        return await merging.listed(self.cells, caller.owner, chat, state, limit, after, needs)

    async def exists(self, caller: Caller, id: str) -> bool:
        """Whether the id is known to be taken, be it by one that can't be read."""
        return bool(await self._peek(_address(caller, id), "state"))

    async def _peek(self, address: str, *fields: str) -> dict[str, str]:
        copies = await self.cells.find(address, must_know=False)
        return await copies[0].bus.record(address, *fields) if copies else {}

    async def _find(self, address: str) -> Sequence[Cell]:
        if copies := await self.cells.find(address):
            return copies
        raise _not_found(keys.id_of(address))

    async def record(self, caller: Caller, id: str, *fields: str) -> dict[str, str]:
        """Those of `fields` that its record has, and its `state`."""
        address = _address(caller, id)
        return await _record((await self._find(address))[0], address, *fields)

    async def read(
        self, caller: Caller, id: str, *extra: str
    ) -> tuple[dict[str, str], Sequence[Entry]]:
        """The record and the log up to the same moment."""
        address = _address(caller, id)
        cell, *_ = await self._find(address)
        record = await _record(cell, address, *_RECORD_FIELDS, *Usage.__annotations__, *extra)
        async with place_for("page", cell.bus):
            log = await cell.bus.log(address, int(record["seq"]))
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
        cell, *replaced = await self._find(address)
        await _record(cell, address)
        for other in replaced if after > 0 and crc is None else ():
            if await other.bus.page(address, after, after):
                message = f"a retry made a second {id} during an outage; attach with its `crc`"
                raise TokenwireError("stream_lost", message)
        last = await find_place(cell.bus, address, after, crc)
        return await self._readmit(cell, caller, address), last

    async def _readmit(self, cell: Cell, caller: Caller, address: str) -> Progress:
        account = await self.admission.for_resuming(cell, caller.account, address)
        tasks, progress = await cell.bus.readmit(address, account)
        cell.send(tasks)
        if progress.state == "missing":
            raise _not_found(keys.id_of(address))
        return progress

    @contextmanager
    def view(self, caller: Caller, id: str, after: Entry | None = None) -> Iterator[Viewer]:
        """Watch what has just been started, read or stopped, for as long as the block lasts."""
        address = _address(caller, id)
        cell = self.cells.place_of(address)
        viewer = Viewer(cell.bus, address, after, self.settings.outage_timeout)
        if after is None or after.event.type != "done":
            cell.relay.add(viewer)
        try:
            yield viewer
        finally:
            cell.relay.remove(viewer)


async def _record(cell: Cell, address: str, *fields: str) -> dict[str, str]:
    record = await cell.bus.record(address, "state", "unstored", *fields)
    if not record or ("unstored" in record and record["state"] == "done"):
        raise _not_found(keys.id_of(address))
    return record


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
