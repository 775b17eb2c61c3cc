"""/v1/status. It is read from Redis, so every gateway says the same."""

from fastapi import APIRouter
from pydantic import BaseModel

from tokenwire.jobs import Kind
from tokenwire_gateway.streams.pool import CellStatus, PoolStats, kinds_of
from tokenwire_gateway.web.dependencies import ApiKeyCaller, GenerationsDep

router = APIRouter()


class ModelStatus(BaseModel):
    model: str
    kind: Kind | None  # None until a worker has said
    workers: int
    queued: int
    running: int
    free_slots: int


class WorkerStatus(BaseModel):
    name: str
    model: str
    device: str
    backend: str
    slots: int
    busy: int
    draining: bool
    pages: int
    pages_used: int
    tokens_computed: int


class Status(BaseModel):
    models: list[ModelStatus]
    workers: list[WorkerStatus]
    cells: list[CellStatus]  # none if there is only one


def summarize(stats: PoolStats) -> Status:
    models, kinds = [], kinds_of(stats.workers)
    for model, queued in stats.queue_depths.items():
        own = [worker for worker in stats.workers if worker.model == model]
        models.append(
            ModelStatus(
                model=model,
                kind=kinds.get(model),
                workers=len(own),
                queued=queued,
                running=sum(worker.busy for worker in own),
                free_slots=sum(worker.free_slots for worker in own),
            )
        )
    workers = [WorkerStatus(**worker.model_dump()) for worker in stats.workers]
    workers.sort(key=lambda worker: worker.name)
    return Status(models=models, workers=workers, cells=stats.cells)


@router.get("/v1/status")
async def status(generations: GenerationsDep, caller: ApiKeyCaller) -> Status:
    """The models, their queues and the workers."""
    return summarize(await generations.pool.stats())
