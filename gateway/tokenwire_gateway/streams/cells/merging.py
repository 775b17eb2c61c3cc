"""Counters, lists and usage over all cells. A page is the first rows of every cell's page."""

from collections import Counter
from collections.abc import Sequence
from datetime import date

from tokenwire.bus.accounts.lists import Page
from tokenwire.bus.accounts.unfinished import Filter, Unfinished
from tokenwire.bus.accounts.usage import Place
from tokenwire.errors import unavailable
from tokenwire_gateway.streams.cells.cell import Cell
from tokenwire_gateway.streams.cells.directory import Cells, Question, partly_down

Series = tuple[str, ...]  # a metric's name and its labels


class Totals:
    """Adds up counters. A cell that is down counts as last read, since a counter must not fall."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._last: dict[Cell, dict[Series, int]] = {}

    async def read(self, question: Question[dict[Series, int]]) -> Counter[Series]:
        self._last |= await self._cells.ask(question)
        totals: Counter[Series] = Counter()
        for counters in self._last.values():
            totals.update(counters)
        return totals


async def listed(
    cells: Cells,
    owner: str,
    chat: str | None,
    state: str | None,
    limit: int,
    after: str | None,
    needs: str,
) -> Page:
    answers = await cells.ask(lambda cell: cell.bus.listed(owner, chat, state, limit, after))
    pages = answers.values()
    oldest_first = sorted((item for page in pages for item in page.items), key=lambda i: i.place)
    newest = {item.id: item for item in oldest_first}  # two cells may have one id
    items = [item for item in reversed(oldest_first) if newest[item.id] is item]
    # A chat's next turn stops the reply before, so a reply that is open is its latest.
    will_do = needs == "any" or (needs == "latest" and items and items[0].state != "done")
    if len(pages) < len(cells.all) and not will_do:
        raise partly_down()
    has_more = len(items) > limit or any(page.next for page in pages)
    return Page(items[:limit], items[:limit][-1].place if has_more else None)


async def unfinished(
    cells: Cells, among: Filter, states: Sequence[str], limit: int, after: str | None
) -> tuple[list[Unfinished], str | None]:
    def order(entry: str) -> tuple[int, str]:
        return states.index(entry.partition(" ")[0]), entry

    pages = await cells.each(lambda cell: cell.bus.unfinished(among, states, limit, after))
    found = {f"{job.state} {job.address}": job for jobs, _ in pages for job in jobs}
    entries = sorted(found, key=order)
    # Beyond the point where any cell stopped looking, the list would have gaps.
    ends = [end for _, end in pages if end] + entries[limit - 1 : -1][:1]
    end = min(ends, key=order, default=None)
    return [found[each] for each in entries if not end or order(each) <= order(end)], end


async def usage(
    cells: Cells, whose: list[str], after: Place, last: date, count: int
) -> list[tuple[Place, list[int]]]:
    async def moves(cell: Cell) -> int:
        return await cell.reports.moves() if cell.is_retired else 0

    before = await cells.each(moves)
    pages = await cells.each(lambda cell: cell.reports.usage(whose, after, last, count))
    if any(number % 2 for number in before) or sum(before) != sum(await cells.each(moves)):
        raise unavailable("`tokenwire retire` has not finished moving a cell's usage")
    rows: dict[Place, list[int]] = {}
    for place, sums in (row for page in pages for row in page):
        rows[place] = list(map(sum, zip(sums, rows.get(place, [0] * len(sums)), strict=True)))
    return sorted(rows.items())[:count]
