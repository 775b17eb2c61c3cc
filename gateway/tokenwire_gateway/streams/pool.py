"""The workers, as a gateway sees them: which models they serve, and how busy they are."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from pydantic import BaseModel

from tokenwire.bus.messages import WorkerInfo
from tokenwire.errors import TokenwireError, invalid, unavailable
from tokenwire.jobs import Kind
from tokenwire.pieces import name_of, wrong_kind
from tokenwire_gateway.streams.cells.cell import Cell
from tokenwire_gateway.streams.cells.directory import READING_REST, Cells, partly_down
from tokenwire_gateway.streams.cells.merging import Series, Totals
from tokenwire_gateway.streams.shared_reading import SharedReading


class CellStatus(BaseModel):
    name: str
    state: Literal["up", "down", "retired"]
    workers: list[str]  # their names
    queued: int
    running: int


class PoolStats(NamedTuple):
    workers: list[WorkerInfo]  # the live ones
    queue_depths: dict[str, int]  # of every model that has been served, or is expected
    counters: dict[Series, int]  # by name, label and model
    cells: list[CellStatus]  # none if there is only one


class Pool:
    """The workers of all cells."""

    def __init__(self, cells: Cells, expected_models: list[str]) -> None:
        self._cells, self._expected = cells, expected_models
        self._counters = Totals(cells)
        self.stats = SharedReading(self._read_stats, READING_REST)

    @property
    def _workers(self) -> list[WorkerInfo]:
        return [worker for cell in self._cells.all for worker in cell.workers]

    async def refresh(self) -> list[WorkerInfo]:
        await self._cells.refresh()
        return self._workers

    async def _read_stats(self) -> PoolStats:
        await self._cells.ask(Cell.read)
        counters = await self._counters.read(lambda cell: cell.bus.counters())
        valid: dict[Series, int] = {key: n for key, n in counters.items() if len(key) == 3}
        known = {worker.model for worker in self._workers} | {key[2] for key in valid}
        models = sorted(known.union(self._expected))
        queues = await self._cells.ask(lambda cell: cell.bus.queue_depths(models))
        depths = {model: sum(each[model] for each in queues.values()) for model in models}
        cells = [_status_of(cell, queues.get(cell, {})) for cell in self._cells.all]
        alive = [worker for worker in self._workers if worker.alive]
        return PoolStats(alive, depths, valid, [] if self._cells.only else cells)

    async def check(self) -> None:
        """Raise `unavailable` unless some cell would take a request, and has a worker for it."""

        async def is_serving(cell: Cell) -> bool:
            await cell.relay.check()
            return not cell.is_retired and any(worker.serving for worker in cell.workers)

        await self.refresh()
        if not any((answers := await self._cells.ask(is_serving, bool)).values()):
            raise unavailable("no worker is serving a model") if answers else partly_down()

    async def has_room(self) -> bool:
        return all((await self._cells.ask(lambda cell: cell.relay.has_room())).values())

    async def resolve(self, model: str | None, kind: Kind = "generate") -> str:
        """The model that a request is for, which must be of this kind."""
        with suppress(TokenwireError):
            return _choose_model(model, kind, self._workers, self._expected)
        workers = await self.refresh()
        if model not in (None, *kinds_of(workers), *self._expected):
            self._cells.check_all_up()
        return _choose_model(model, kind, workers, self._expected)

    def count_serving(self, model: str) -> int:
        return sum(worker.model == model and worker.serving for worker in self._workers)

    async def served_name(self, name: str | None) -> str | None:
        """The model that a name is an alias of. A served name wins, and any other stays."""
        if name is None or name in self._expected:
            return name
        found = _models_called(name, self._workers) or _models_called(name, await self.refresh())
        if len(found) > 1:
            raise invalid(f"model: {name!r} is an alias of both {' and '.join(found)}", "model")
        return found[0] if found else name

    def reads_images(self, model: str) -> bool:
        """While it has no worker, the one that comes decides."""
        own = [worker for worker in self._workers if worker.model == model]
        return all(worker.images for worker in [each for each in own if each.serving] or own)

    async def sampling_defaults(self, model: str | None) -> dict[str, float]:
        """What a request that names no sampling option gets. Empty if no worker has said."""
        try:
            name = await self.resolve(model)
        except TokenwireError:
            return {}
        own = [worker for worker in self._workers if worker.model == name]
        return max(own, key=lambda worker: worker.serving).sampling if own else {}


def _status_of(cell: Cell, queue_depths: dict[str, int]) -> CellStatus:
    alive = [worker for worker in cell.workers if worker.alive]
    return CellStatus(
        name=cell.name,
        state="down" if not cell.is_up else "retired" if cell.is_retired else "up",
        workers=sorted(worker.name for worker in alive),
        queued=sum(queue_depths.values()),
        running=sum(worker.busy for worker in alive),
    )


def _models_called(name: str, workers: list[WorkerInfo]) -> list[str]:
    # A model that has just left may be restarting, unless its very name has become an alias.
    is_passed_on = any(name in each.aliases for each in workers if each.serving)
    if any(each.model == name and (each.alive or not is_passed_on) for each in workers):
        return [name]
    claimed = [each for each in workers if any(_fits(name, alias) for alias in each.aliases)]
    # One that has just left keeps its aliases only until another model claims them.
    return sorted(
        {each.model for each in claimed if each.serving} or {each.model for each in claimed}
    )


def _fits(name: str, alias: str) -> bool:
    """Only * is special: Claude Code has names such as `opus[1m]`."""
    return fnmatchcase(name, alias.replace("[", "[[]").replace("?", "[?]"))


def kinds_of(workers: list[WorkerInfo]) -> dict[str, Kind]:
    """By model. Where a name has passed to another model, the worker that serves it now decides."""
    in_order = sorted(workers, key=lambda worker: (worker.serving, worker.started))
    return {worker.model: worker.kind for worker in in_order}


def _choose_model(
    model: str | None, kind: Kind, workers: list[WorkerInfo], expected: Sequence[str]
) -> str:
    kinds = kinds_of(workers)
    if model is not None and kinds.get(model, kind) != kind:
        raise wrong_kind(model, kinds[model], kind)
    # A model whose last worker has only just left still takes requests: they wait for its restart.
    # Only a worker can tell the kind of an expected model, and refuses a job of another.
    recent = {name for name in (*kinds, *expected) if kinds.get(name, kind) == kind}
    served = sorted(recent & {worker.model for worker in workers if worker.serving} or recent)
    if model is not None and model in recent:
        return model
    if not served:
        raise unavailable(f"no worker is serving {name_of(kind) if kinds else 'a model'}")
    if model is not None:
        message = f"model: {model!r} is not served; choose from {', '.join(served)}"
        raise TokenwireError("model_not_found", message, param="model")
    if len(served) > 1:
        raise invalid(f"model: required while several are served: {', '.join(served)}", "model")
    return served[0]
