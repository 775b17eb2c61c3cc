"""/v1/models: what the pool serves."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from tokenwire.errors import TokenwireError
from tokenwire_gateway.web.dependencies import CallerDep, GenerationsDep

router = APIRouter()


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tokenwire"
    max_model_len: int
    chat_template: bool
    diffusion: bool


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/v1/models")
async def models(generations: GenerationsDep, caller: CallerDep) -> ModelList:
    """What live workers serve, of the models that the caller may use."""
    caller.check_generation(None)
    served = {
        worker.model: Model(
            id=worker.model,
            created=worker.started,
            max_model_len=worker.context,
            chat_template=worker.chat_template,
            diffusion=worker.diffusion,
        )
        for worker in await generations.pool.refresh()
        if worker.serving and caller.may_use(worker.model)
    }
    return ModelList(data=[served[name] for name in sorted(served)])


@router.get("/v1/models/{name:path}")
async def model(name: str, generations: GenerationsDep, caller: CallerDep) -> Model:
    for served in (await models(generations, caller)).data:
        if served.id == name:
            return served
    raise TokenwireError("model_not_found", f"model: {name[:200]!r} is not served", param="model")
