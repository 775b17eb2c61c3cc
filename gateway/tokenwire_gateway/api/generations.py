"""/v1/generations: read or stop one generation, whichever dialect started it."""

import json

from fastapi import APIRouter
from pydantic import BaseModel

from tokenwire.protocol import State, Usage
from tokenwire_gateway.web.dependencies import CallerDep, GenerationsDep

router = APIRouter()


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


@router.get("/v1/generations/{id}")
async def read_generation(id: str, generations: GenerationsDep, caller: CallerDep) -> Generation:
    """A generation as it stands. Reading it is not watching it."""
    record, log = await generations.read(caller, id)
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
async def stop_generation(id: str, generations: GenerationsDep, caller: CallerDep) -> Stopped:
    """Stop for good. A state of `running` means that its worker ends it within a token."""
    return Stopped(id=id, state=await generations.stop(caller, id))
