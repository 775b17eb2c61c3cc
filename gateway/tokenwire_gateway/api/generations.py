"""The HTTP routes that look at the system or at one generation."""

import json
import math
import time
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from tokenwire.bus.gateway import unavailable
from tokenwire.errors import TokenwireError
from tokenwire.protocol import State, Usage
from tokenwire_gateway.api.bodies import read_body, takes
from tokenwire_gateway.api.dependencies import KeyHolder, Owner, Service

router = APIRouter()


class Health(BaseModel):
    status: Literal["ok"] = "ok"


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


class Generation(BaseModel):
    id: str
    model: str
    state: State
    worker: str | None
    text: str
    usage: Usage
    finish_reason: str | None
    error: dict[str, str] | None


class Stopped(BaseModel):
    id: str
    state: str


class TokenRequest(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    subject: str = Field(min_length=1, max_length=256)
    expires_in: int = Field(900, ge=1, le=24 * 3600)


class MintedToken(BaseModel):
    token: str
    expires_at: int


@router.get("/health")
async def health() -> Health:
    """The process is alive."""
    return Health()


@router.get("/ready")
async def ready(generations: Service) -> Health:
    """Redis answers and a worker serves a model."""
    if not any(worker.serving for worker in await generations.pool.refresh()):
        raise unavailable("no worker is serving a model")
    return Health()


@router.get("/v1/models")
async def models(generations: Service, owner: Owner) -> ModelList:
    """What live workers serve."""
    served = {
        worker.model: Model(
            id=worker.model,
            created=worker.started,
            max_model_len=worker.context,
            chat_template=worker.chat_template,
            diffusion=worker.diffusion,
        )
        for worker in await generations.pool.refresh()
        if worker.serving
    }
    return ModelList(data=[served[name] for name in sorted(served)])


@router.get("/v1/models/{name:path}")
async def model(name: str, generations: Service, owner: Owner) -> Model:
    for served in (await models(generations, owner)).data:
        if served.id == name:
            return served
    raise TokenwireError("model_not_found", f"model: {name[:200]!r} is not served", param="model")


@router.get("/v1/generations/{id}")
async def read_generation(id: str, generations: Service, owner: Owner) -> Generation:
    """A generation as it stands. Reading it is not watching it."""
    record, log = await generations.read(owner, id)
    events = [json.loads(entry.event) for entry in log]
    return Generation(
        id=id,
        model=record["model"],
        state=record["state"],
        worker=record.get("worker"),
        text="".join(event.get("text", "") for event in events),
        usage={name: int(record.get(name, 0)) for name in Usage.__annotations__},
        finish_reason=record.get("finish_reason"),
        error=events[-1].get("error"),
    )


@router.post("/v1/generations/{id}/stop")
async def stop_generation(id: str, generations: Service, owner: Owner) -> Stopped:
    """Stop for good. A state of `running` means that its worker ends it within a token."""
    return Stopped(id=id, state=await generations.stop(owner, id))


@router.post("/v1/tokens", openapi_extra=takes(TokenRequest))
async def mint_token(http: Request, holder: KeyHolder) -> MintedToken:
    """A short-lived token for one end user, who then sees no generations but their own."""
    wanted = await read_body(http, TokenRequest)
    expires_at = math.ceil(time.time()) + wanted.expires_in
    return MintedToken(token=holder.mint(wanted.subject, expires_at), expires_at=expires_at)
