"""What FastAPI hands to the routes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer
from starlette.requests import HTTPConnection

from tokenwire.errors import TokenwireError, invalid
from tokenwire_gateway.access.caller import Caller, bearer, unauthorized
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.streams.fairness import place_for
from tokenwire_gateway.streams.generations import Generations


async def _generations(request: Request) -> Generations:
    generations: Generations = request.app.state.generations
    return generations


async def _held(request: Request) -> AsyncIterator[AsyncExitStack]:
    """The places that a call holds until its route returns, and so not while it streams."""
    async with AsyncExitStack() as request.state.held:
        yield request.state.held


def caller_of(connection: HTTPConnection, authenticator: Authenticator) -> Caller:
    """Who makes a request or opens a socket, by its headers and its query."""
    credential, query = bearer(connection.headers), connection.query_params
    if credential is None and "token" in query and authenticator.requires_keys:
        # An EventSource can't set headers. A URL gets into logs, so it may open only one reply.
        caller = authenticator.identify(query["token"])
        if caller.claims.generation is None:
            raise unauthorized("only a token with a `generation` claim may come as ?token=")
    else:
        caller = authenticator.identify(credential)
    return caller.acting_as(query.get("subject"))


# The unused HTTPBearer puts the scheme on the OpenAPI page.
async def _caller(
    request: Request,
    held: Annotated[AsyncExitStack, Depends(_held, scope="function")],
    _: Annotated[object, Depends(HTTPBearer(auto_error=False))],
) -> Caller:
    caller = caller_of(request, request.app.state.authenticator)
    if request.method == "GET":  # it may read whole logs
        await held.enter_async_context(place_for("read"))
    return caller


async def _api_key_caller(caller: Annotated[Caller, Depends(_caller)]) -> Caller:
    if caller.expires_at:
        raise TokenwireError("forbidden", "this route needs an API key, not a token")
    return caller


def only_parameters(*known: str) -> Callable[[Request, Caller], Awaitable[None]]:
    """For a route with filters, where a misspelt one would give everything."""

    async def check(request: Request, _: CallerDep) -> None:
        for name in request.query_params:
            if name not in known:
                message = f"{name[:100]}: not a parameter; there are {', '.join(known)}"
                raise invalid(message, name[:100])

    return check


GenerationsDep = Annotated[Generations, Depends(_generations)]
CallerDep = Annotated[Caller, Depends(_caller)]
ApiKeyCaller = Annotated[Caller, Depends(_api_key_caller)]
