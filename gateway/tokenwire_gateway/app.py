"""Puts the gateway together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from tokenwire.settings import Settings
from tokenwire_gateway import bodies, http_errors, routes
from tokenwire_gateway.connection import Connection
from tokenwire_gateway.generations import Generations
from tokenwire_gateway.openai import chat, completions, responses


def create_app(settings: Settings) -> ASGIApp:
    generations = Generations(settings)

    @asynccontextmanager
    async def lifespan(api: FastAPI) -> AsyncIterator[None]:
        async with generations.running():
            yield

    api = FastAPI(
        title="Tokenwire", version=version("tokenwire"), lifespan=lifespan, redoc_url=None
    )
    api.state.generations = generations
    api.include_router(routes.router)
    for module in (completions, chat, responses):
        api.include_router(module.router)
    http_errors.install(api)
    bodies.document(api)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Sockets skip FastAPI, whose layers would each be crossed once per token.
        if scope["type"] == "websocket" and scope["path"] == "/v1/ws":
            await Connection(WebSocket(scope, receive, send), generations, settings).serve()
        else:
            await api(scope, receive, send)

    return app
