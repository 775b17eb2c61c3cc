"""Creates new work in one cell: once, and within limits that hold over all cells."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from tokenwire.bus import keys
from tokenwire.bus.accounts import limits
from tokenwire.bus.accounts.account import Account, Held
from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.messages import Task, WorkerInfo
from tokenwire.bus.placement.prefixes import conversation_of
from tokenwire.bus.placement.workers import Load
from tokenwire.bus.server.failures import RedisUnavailable
from tokenwire.errors import TokenwireError, unavailable
from tokenwire.jobs import Job, lane_of
from tokenwire.request import Request
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.streams.cells.cell import Cell
from tokenwire_gateway.streams.cells.directory import Cells, Question, Result, Survey, partly_down
from tokenwire_gateway.streams.cells.spread import distance, in_order, most_tokens

Create = Callable[[GatewayBus, Account], Awaitable[list[Task] | None]]

_HELD_LIMITS = {"max_open", "tokens_per_day", "stored_mb"}
_RACING_SHARE = 16  # calls that race can overshoot `max_open`, so only this fraction of it may
_REMEMBERED = 2**16
_DAY_SECONDS = 86_400


class Work(NamedTuple):
    """The jobs of one call."""

    model: str
    job: Job
    addresses: list[str]
    account: Account
    request: Request | None = None  # the first, unless the job is a piece
    may_be_retry: bool = False  # its caller chose its id
    is_admitted: bool = False  # a later piece of a call
    weights: str | None = None  # that its worker must have

    @property
    def lane(self) -> str:
        return lane_of(self.model, self.job)

    def suits(self, worker: WorkerInfo) -> bool:
        return worker.model == self.model and self.weights in (None, worker.weights)


class Admission:
    """Chooses a cell for each call, and tells it what the caller holds in the others."""

    def __init__(self, settings: GatewaySettings, cells: Cells) -> None:
        self._settings, self._cells = settings, cells
        self._racing: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()
        self._reported: OrderedDict[object, dict[Cell, Held]] = OrderedDict()  # by day and tag

    async def accept(self, work: Work, create: Create) -> bool:
        """False if the same call was accepted before."""
        if self._cells.only:
            return await _create(self._cells.only, create, work.account)
        address = work.addresses[0]
        scopes = [] if work.is_admitted else self._scopes(work.account, address)
        async with AsyncExitStack() as places:
            for scope in (scope for scope in scopes if "max_open" in scope):
                racing = asyncio.Semaphore(1 + scope["max_open"] // _RACING_SHARE)
                name = (scope["name"], scope["tag"], scope["max_open"])
                await places.enter_async_context(self._racing.setdefault(name, racing))
            found = Survey([], {}, [])
            needs_held = any(_HELD_LIMITS & scope.keys() for scope in scopes)
            if work.may_be_retry or needs_held:
                found = await self._cells.survey(address, needs_held)
            if found.copies:
                self._cells.remember(work.addresses, found.copies[0])
                return await _create(found.copies[0], create, work.account)
            has_rate = any("requests_per_minute" in scope for scope in scopes)
            charge, is_new = partial(self._charge_rate, work), False
            if has_rate:
                await charge(len(work.addresses))
            try:
                is_new = await self._place(work, create, found)
            finally:
                if has_rate and not is_new:
                    with suppress(TokenwireError):
                        await charge(-len(work.addresses))
            return is_new

    async def for_resuming(self, cell: Cell, account: Account, address: str) -> Account:
        """The account with which a paused generation may open again."""
        scopes = [] if self._cells.only else self._scopes(account, address)
        if not any("max_open" in scope for scope in scopes):
            return account
        found = await self._cells.survey(address, needs_held=True)
        return replace(account, elsewhere=self._elsewhere(cell, address, found))

    def _scopes(self, account: Account, address: str) -> list[dict[str, Any]]:
        scopes: list[dict[str, Any]] = limits.arguments(self._settings, account, address)["scopes"]
        return scopes

    async def _place(self, work: Work, create: Create, found: Survey) -> bool:
        """Create it in the best cell that can take it."""
        address, left = work.addresses[0], await self._candidates(work)
        failed: dict[Cell, TokenwireError] = {}
        # Counted at once, so that a burst doesn't overfill a cell before it is next read.
        load = left[0].loads.get(work.lane, Load(0, 0))
        load.jobs += len(work.addresses)
        while left := [cell for cell in left if cell.is_up and cell not in failed]:
            cell = await self._agree(work, left[0], failed) if work.may_be_retry else left[0]
            if not cell.is_up:
                continue
            elsewhere = self._elsewhere(cell, address, found)
            unchecked = 1 if failed or (found.silent and work.may_be_retry) else None
            account = replace(work.account, elsewhere=elsewhere, unchecked=unchecked)
            self._cells.remember(work.addresses, cell)
            try:
                await self._bring_images(cell, work)
                is_new = await _create(cell, create, account)
            except RedisUnavailable as failure:  # if it was created all the same, it is withdrawn
                cell.note(failure)
                failed[cell] = failure
            except TokenwireError:
                load.jobs -= len(work.addresses)
                raise
            else:
                for silent in (*found.silent, *failed) if work.may_be_retry else ():
                    silent.missed.append(partial(self._cells.survey, address))  # ends its copy
                return is_new
        raise next(iter(failed.values()), partly_down())

    async def _candidates(self, work: Work) -> list[Cell]:
        """The best first. While no worker serves the model, it waits where one is expected."""
        lane = work.lane
        if not any(lane in cell.loads for cell in self._open()):
            await self._cells.refresh()
        able = [cell for cell in self._open() if any(map(work.suits, cell.workers))]
        if not able and work.model in self._settings.expected_models:
            able = self._expecting(work.model)
        if not able:
            raise unavailable(f"no part of the pool that serves {work.model} can take work")
        serving = _large_enough([cell for cell in able if lane in cell.loads], work)
        loads = {cell.name: cell.loads[lane] for cell in serving}
        address = work.addresses[0]
        opening = conversation_of(work.request) if work.request else address.encode()
        conversation = hashlib.sha256(keys.owner_of(address).encode() + opening).digest()
        names = in_order(conversation, loads or {cell.name: Load(1, 0) for cell in able})
        by_name = {cell.name: cell for cell in able}
        return [by_name[name] for name in names]

    def _expecting(self, model: str) -> list[Cell]:
        """Work never leaves its cell, so it must wait where the model's worker will come."""
        staying = [cell for cell in self._cells.all if not cell.is_retired]
        if known := [cell for cell in staying if model in cell.has_served]:
            return [cell for cell in known if cell.is_up]
        return staying if all(cell.is_up for cell in staying) else []

    def _open(self) -> list[Cell]:
        return [cell for cell in self._cells.all if cell.is_up and not cell.is_retired]

    async def _agree(self, work: Work, best: Cell, failed: Collection[Cell]) -> Cell:
        """Gateways that race with one id all go to one cell, which creates it once."""
        job = f"{work.addresses[0]} {work.model}"
        name = await self._at_home(job, lambda home: home.bus.choose_cell(job, best.name, False))
        for cell in self._open():
            if cell.name == name and cell not in failed:
                return cell
        await self._at_home(job, lambda home: home.bus.choose_cell(job, best.name, True))
        return best

    async def _charge_rate(self, work: Work, count: int) -> None:
        arguments = (work.account, work.addresses[0], work.model, count)
        key = keys.tenant_of(work.addresses[0])
        await self._at_home(key, lambda home: home.bus.charge_rate(*arguments))

    async def _at_home(self, topic: str, question: Question[Result]) -> Result:
        """Ask the one cell that keeps track of a topic, or if that fails the next."""

        def rank(cell: Cell) -> tuple[bool, float]:
            # One that has no worker yet may not be on every gateway's list.
            return not cell.workers, distance(topic.encode(), cell.name)

        for home in sorted(self._open(), key=rank):
            if answers := await self._cells.ask(question, among=[home]):
                return answers[home]
        raise partly_down()

    def _elsewhere(self, cell: Cell, address: str, found: Survey) -> dict[str, Held]:
        """What the other cells hold. For one that is silent, what it last reported today."""
        sums, day = {}, time.time() // _DAY_SECONDS
        tags = {"key": keys.tenant_of(address), "user": keys.owner_of(address)}
        for scope, tag in tags.items() if found.held else ():
            held = self._reported.pop((day, tag), {})
            held |= {each: answer[scope] for each, answer in found.held.items()}
            self._reported[day, tag] = {each: some for each, some in held.items() if any(some)}
            if len(self._reported) > _REMEMBERED:
                self._reported.popitem(last=False)
            others = (some for each, some in held.items() if each is not cell)
            sums[scope] = Held(*map(sum, zip(*others, strict=True)))
        return sums

    async def _bring_images(self, cell: Cell, work: Work) -> None:
        """A stored conversation names its images by digest, and another cell may have them."""
        address = work.addresses[0]
        for digest, data in work.request.images.items() if work.request else ():
            if data is None and not await cell.bus.has_image(address, digest):
                await cell.bus.upload(address, {digest: await self._image(address, digest)})

    async def _image(self, address: str, digest: str) -> bytes | None:
        found = await self._cells.ask(lambda cell: cell.bus.image(address, digest), bool)
        if not any(found.values()) and len(found) < len(self._cells.all):
            raise partly_down()
        return next(filter(None, found.values()), None)


def _large_enough(cells: list[Cell], work: Work) -> list[Cell]:
    """Those whose context is sure to hold the job, or else those with the largest."""
    contexts = {}
    for cell in cells:
        own = (each.context for each in cell.workers if each.serving and work.suits(each))
        contexts[cell] = max(own, default=0)
    if len(sizes := set(contexts.values())) < 2:
        return cells
    needed = min(most_tokens(work.request), max(sizes))
    return [cell for cell in cells if contexts[cell] >= needed]


async def _create(cell: Cell, create: Create, account: Account) -> bool:
    tasks = await create(cell.bus, account)
    cell.send(tasks or [])
    return tasks is not None
