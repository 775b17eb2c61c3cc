"""/health and /ready, the probes of a load balancer. Neither needs a key."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from tokenwire_gateway.web.dependencies import GenerationsDep

router = APIRouter()


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health() -> Health:
    """The process is alive."""
    return Health()


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(generations: GenerationsDep) -> Health:
    """Redis would take a request, and a worker serves a model."""
    await generations.pool.check()
    return Health()
