"""What FastAPI hands to the routes."""

from typing import Annotated

from fastapi import Depends, Request

from tokenwire_gateway.generations import Generations


async def _generations(request: Request) -> Generations:
    generations: Generations = request.app.state.generations
    return generations


async def _owner() -> str:
    return ""


Service = Annotated[Generations, Depends(_generations)]
Owner = Annotated[str, Depends(_owner)]
