"""What FastAPI hands to the routes."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from tokenwire.errors import TokenwireError
from tokenwire_gateway.access.keys import Access, Caller, bearer
from tokenwire_gateway.streams.generations import Generations


async def _generations(request: Request) -> Generations:
    generations: Generations = request.app.state.generations
    return generations


async def _caller(
    request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> Caller:
    access: Access = request.app.state.access
    return access.identify(bearer(request.headers))


async def _owner(caller: Annotated[Caller, Depends(_caller)]) -> str:
    return caller.owner


async def _key_holder(caller: Annotated[Caller, Depends(_caller)]) -> Caller:
    if caller.expires_at:
        raise TokenwireError("forbidden", "this route needs an API key, not a token")
    return caller


Service = Annotated[Generations, Depends(_generations)]
Owner = Annotated[str, Depends(_owner)]
KeyHolder = Annotated[Caller, Depends(_key_holder)]
