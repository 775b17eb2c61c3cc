"""Asks all cells at once, and finds the one that has a generation."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from operator import itemgetter
from typing import NamedTuple, TypeVar

from tokenwire.bus.accounts.account import Held
from tokenwire.bus.server.failures import RedisUnavailable
from tokenwire.errors import TokenwireError, unavailable
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.streams.cells.cell import Cell, Loop
from tokenwire_gateway.streams.shared_reading import SharedReading

Result = TypeVar("Result")
Question = Callable[[Cell], Awaitable[Result]]

READING_REST = 0.05
_PATIENCE = 0.2  # for the other cells, once one has given the answer that was wanted
_REMEMBERED = 2**16
_REPLACED = TokenwireError("conflict", "a retry under this id took its place during an outage")


class Survey(NamedTuple):
    """What the cells say of an address."""

    copies: list[Cell]  # those that have it, the one that counts first
    held: dict[Cell, dict[str, Held]]  # by its key and its user, in each cell, if asked for
    silent: list[Cell]
    may_have_more: bool = False  # a copy was made in an outage, and a cell is silent now


class Cells:
    """The pool's cells. If there is only one, nothing is asked that a call would not ask anyway."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.all = [Cell(settings, url) for url in settings.redis_urls]
        self.only = self.all[0] if len(self.all) == 1 else None
        self.refresh = SharedReading(partial(self.ask, Cell.read), READING_REST)
        self._places: OrderedDict[str, Cell] = OrderedDict()  # by address

    @asynccontextmanager
    async def running(self, upkeep: Iterable[Loop]) -> AsyncIterator[None]:
        """Run the cells' loops and `upkeep`. An exception in one ends the block."""
        loops = [*(loop for cell in self.all for loop in cell.loops()), *upkeep]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop) for loop in loops]
            yield
            for task in tasks:
                task.cancel()
        for cell in self.all:
            await cell.close()

    async def ask(
        self,
        question: Question[Result],
        is_wanted: Callable[[Result], object] = lambda _: False,
        among: Iterable[Cell] = (),
    ) -> dict[Cell, Result]:
        """The answers of the cells that are up. Only a lone cell's failure is raised."""
        if self.only:
            return {self.only: await question(self.only)}
        answers: dict[Cell, Result] = {}

        async def ask_one(cell: Cell) -> None:
            try:
                answers[cell] = await question(cell)
            except RedisUnavailable as failure:
                cell.note(failure)

        up = [cell for cell in among or self.all if cell.is_up]
        asked = {asyncio.create_task(ask_one(cell)): cell for cell in up}
        try:
            waiting = set(asked)
            while waiting and not any(map(is_wanted, answers.values())):
                done, waiting = await asyncio.wait(waiting, timeout=_PATIENCE)
                for task in done:
                    task.result()
                waiting = {task for task in waiting if asked[task].is_up}
        finally:
            for task in asked:
                task.cancel()
        return dict(answers)

    async def each(self, question: Question[Result]) -> list[Result]:
        """Every cell's answer. If one is down, the others are still asked."""
        answers = await self.ask(question)
        if len(answers) < len(self.all):
            raise partly_down()
        return list(answers.values())

    def check_all_up(self) -> None:
        """Before saying that the pool lacks something."""
        if not all(cell.is_up for cell in self.all):
            raise partly_down()

    async def survey(self, address: str, needs_held: bool = False) -> Survey:
        answers = await self.ask(lambda cell: cell.bus.survey(address, needs_held), itemgetter(0))
        copies = {cell: copy for cell, (copy, _) in answers.items() if copy}
        ranked = sorted(copies, key=lambda cell: (copies[cell], cell.name), reverse=True)
        if ranked:
            self.remember([address], ranked[0])
        if ranked[1:]:
            await self.ask(
                lambda cell: cell.bus.fail(copies[cell].call, _REPLACED), among=ranked[1:]
            )
        held = {cell: held for cell, (_, held) in answers.items() if needs_held}
        silent = [cell for cell in self.all if cell not in answers]
        return Survey(ranked, held, silent, bool(silent and ranked and copies[ranked[0]].unchecked))

    async def find(self, address: str, must_know: bool = True) -> list[Cell]:
        """The cells that may have a generation or a group, the one that counts first."""
        if self.only:
            return [self.only]
        found = await self.survey(address)
        if must_know and found.silent and not found.copies:
            raise partly_down()
        return found.copies

    async def everywhere(
        self, address: str, action: Question[Result], must_reach_all: bool = False
    ) -> Result | None:
        """Stop or delete every copy. Returns the result for the one that counts."""
        if self.only:
            return await action(self.only)
        found = await self.survey(address)
        targets = found.copies or self.all  # a stop may have overtaken its generation
        answers = await self.ask(action, among=targets)
        if found.copies:
            for cell in (*found.silent, *(cell for cell in targets if cell not in answers)):
                cell.missed.append(partial(action, cell))
        result = next(filter(None, map(answers.get, targets)), None)
        may_have_missed = found.may_have_more or len(answers) < len(targets)
        if may_have_missed and (must_reach_all or not result):
            raise partly_down()
        return result

    def remember(self, addresses: Iterable[str], cell: Cell) -> None:
        for address in () if self.only else addresses:
            self._places[address] = cell
            self._places.move_to_end(address)
            if len(self._places) > _REMEMBERED:
                self._places.popitem(last=False)

    async def last_seen(self, address: str) -> list[Cell]:
        """As `find`, but asks only if this gateway has forgotten, as during a long reply."""
        return [self._places[address]] if address in self._places else await self.find(address)

    def place_of(self, address: str) -> Cell:
        """Where this gateway has just created or found a generation."""
        if cell := self.only or self._places.get(address):
            return cell
        raise unavailable("this gateway has lost track of the generation")


def partly_down() -> TokenwireError:
    return unavailable("part of the pool can't be reached")
