"""Puts the gateway together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from tokenwire_gateway import playground
from tokenwire_gateway.access.keys import Access
from tokenwire_gateway.access.origins import check_source
from tokenwire_gateway.api import bodies, http_errors
from tokenwire_gateway.api import generations as routes
from tokenwire_gateway.api.openai import chat, completions, responses
from tokenwire_gateway.api.websocket import Connection
from tokenwire_gateway.operations import metrics as monitoring
from tokenwire_gateway.streams.generations import Generations


def create_app(generations: Generations) -> ASGIApp:
    settings = generations.settings
    access = Access(settings.api_keys)

    @asynccontextmanager
    async def lifespan(api: FastAPI) -> AsyncIterator[None]:
        async with generations.running():
            yield

    api = FastAPI(
        title="Tokenwire", version=version("tokenwire"), lifespan=lifespan, redoc_url=None
    )
    api.state.generations = generations
    api.state.access = access
    api.include_router(routes.router)
    for module in (completions, chat, responses, monitoring, playground):
        api.include_router(module.router)
    http_errors.install(api)
    bodies.document(api)
    if settings.cors_origins:
        api.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-should-retry"],
        )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (refusal := check_source(scope, settings)):
            await http_errors.error_response(refusal)(scope, receive, send)
        # Sockets skip FastAPI, whose layers would each be crossed once per token.
        elif scope["type"] == "websocket" and scope["path"] == "/v1/ws":
            await Connection(WebSocket(scope, receive, send), generations, access).serve()
        else:
            await api(scope, receive, send)

    return app
