"""/v1/models: what the pool serves."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from tokenwire.errors import TokenwireError
from tokenwire.jobs import Kind
from tokenwire_gateway.streams.pool import kinds_of
from tokenwire_gateway.web.dependencies import CallerDep, GenerationsDep

router = APIRouter()


class Model(BaseModel):
    """The defaults stand in for what only a worker can tell, while an expected model has none."""

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "tokenwire"
    kind: Kind | None = None
    max_model_len: int = 0
    chat_template: bool = True
    diffusion: bool = False
    input_modalities: list[Literal["text", "image"]] = ["text"]


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/v1/models")
async def models(generations: GenerationsDep, caller: CallerDep) -> ModelList:
    """What live workers serve and `expected_models`, of those that the caller may use."""
    caller.check_generation(None)
    pool, expected = generations.pool, generations.settings.expected_models
    workers = await pool.refresh()
    kinds = kinds_of(workers)
    # A client that picks from this list could otherwise never bring a model up from zero.
    served = {name: Model(id=name, kind=kinds.get(name)) for name in expected}
    serving = [worker for worker in workers if worker.serving]
    # The worker with the smallest context comes last, and speaks for its model.
    served |= {
        worker.model: Model(
            id=worker.model,
            created=worker.started,
            kind=worker.kind,
            max_model_len=worker.context,
            chat_template=worker.chat_template,
            diffusion=worker.diffusion,
            input_modalities=["text", "image"] if pool.reads_images(worker.model) else ["text"],
        )
        for worker in sorted(serving, key=lambda worker: worker.context, reverse=True)
    }
    return ModelList(data=[served[name] for name in sorted(served) if caller.may_use(name)])


@router.get("/v1/models/{name:path}")
async def model(name: str, generations: GenerationsDep, caller: CallerDep) -> Model:
    wanted = await generations.pool.served_name(name)
    for served in (await models(generations, caller)).data:
        if served.id == wanted:
            return served
    generations.cells.check_all_up()
    raise TokenwireError("model_not_found", f"model: {name[:200]!r} is not served", param="model")
