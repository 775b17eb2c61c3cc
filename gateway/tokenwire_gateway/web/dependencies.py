"""What FastAPI hands to the routes."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from tokenwire.errors import TokenwireError
from tokenwire_gateway.access.caller import Caller, bearer
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.streams.generations import Generations


async def _generations(request: Request) -> Generations:
    generations: Generations = request.app.state.generations
    return generations


# The unused HTTPBearer puts the scheme on the OpenAPI page.
async def _caller(
    request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> Caller:
    authenticator: Authenticator = request.app.state.authenticator
    return authenticator.identify(bearer(request.headers))


async def _api_key_caller(caller: Annotated[Caller, Depends(_caller)]) -> Caller:
    if caller.expires_at:
        raise TokenwireError("forbidden", "this route needs an API key, not a token")
    return caller


GenerationsDep = Annotated[Generations, Depends(_generations)]
CallerDep = Annotated[Caller, Depends(_caller)]
ApiKeyCaller = Annotated[Caller, Depends(_api_key_caller)]
