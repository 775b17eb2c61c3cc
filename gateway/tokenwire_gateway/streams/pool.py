"""The workers, as a gateway sees them: what they serve, and how work gets to them."""

import asyncio
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.messages import Task, WorkerInfo
from tokenwire.bus.server.failures import Outage, carrying_on
from tokenwire.bus.tasks.queues import TaskSender, celery_app
from tokenwire.errors import TokenwireError, invalid, unavailable
from tokenwire.jobs import Kind
from tokenwire.pieces import name_of, wrong_kind
from tokenwire_gateway.streams.shared_reading import SharedReading

SWEEP_INTERVAL = 0.2
_WORKERS_PER_SWEEP = 32  # a larger pool is read less often than it is swept
_READING_REST = 0.05


class PoolStats(NamedTuple):
    workers: list[WorkerInfo]  # the live ones
    queue_depths: dict[str, int]  # of every model that has been served, or is expected
    counters: dict[tuple[str, ...], int]  # by name, label and model


class Pool:
    """Knows the workers, sends them tasks, and sweeps up after those that are lost."""

    def __init__(self, bus: GatewayBus, redis_url: str) -> None:
        self._bus = bus
        self._expected = bus.settings.expected_models
        self._celery = celery_app(redis_url)
        self._sender = TaskSender(self._celery)
        self._workers: list[WorkerInfo] = []
        self.refresh = SharedReading(self._read_workers, _READING_REST)
        self.stats = SharedReading(self._read_stats, _READING_REST)

    async def _read_workers(self) -> list[WorkerInfo]:
        self._workers = await self._bus.workers()
        return self._workers

    async def _read_stats(self) -> PoolStats:
        workers, counters = await self._read_workers(), await self._bus.counters()
        counters = {key: count for key, count in counters.items() if len(key) == 3}
        known = {worker.model for worker in workers} | {key[2] for key in counters}
        models = sorted(known.union(self._expected))
        depths = {model: await self._bus.queue_depth(model) for model in models}
        return PoolStats([worker for worker in workers if worker.alive], depths, counters)

    async def resolve(self, model: str | None, kind: Kind = "generate") -> str:
        """The model that a request is for, which must be of this kind."""
        try:
            return _choose_model(model, kind, self._workers, self._expected)
        except TokenwireError:
            return _choose_model(model, kind, await self.refresh(), self._expected)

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

    def send(self, tasks: list[Task]) -> None:
        self._sender.send(tasks)

    async def sweep_forever(self) -> None:
        """Place again what lost its worker or its task, make room, and end what timed out."""
        outage = Outage("the sweep")
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_workers())
            while True:
                with carrying_on("the sweep"), outage:
                    self.send(await self._bus.sweep())
                await asyncio.sleep(SWEEP_INTERVAL)

    async def _follow_workers(self) -> None:
        while True:
            with carrying_on("reading the workers"):
                await self._read_workers()
            await asyncio.sleep(SWEEP_INTERVAL * (1 + len(self._workers) // _WORKERS_PER_SWEEP))

    def close(self) -> None:
        self._sender.close()
        self._celery.close()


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
