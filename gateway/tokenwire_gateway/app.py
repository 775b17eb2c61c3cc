"""Puts the gateway together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from tokenwire_gateway import playground
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.access.origins import origin_error
from tokenwire_gateway.api import generations as generation_routes
from tokenwire_gateway.api import models, tokens
from tokenwire_gateway.api.openai import chat, completions, responses
from tokenwire_gateway.api.ui_chat import routes as ui_chat
from tokenwire_gateway.api.websocket import Connection
from tokenwire_gateway.operations import health, metrics, status
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.web import bodies, errors

_ROUTERS = (
    health.router,
    models.router,
    generation_routes.router,
    tokens.router,
    completions.router,
    chat.router,
    responses.router,
    ui_chat.router,
    status.router,
    metrics.router,
    playground.router,
)
_EXPOSED_HEADERS = (
    "retry-after",
    "x-should-retry",
    "x-request-id",
    "x-vercel-ai-ui-message-stream",
)


def create_app(generations: Generations) -> ASGIApp:
    settings = generations.settings
    authenticator = Authenticator(settings)

    @asynccontextmanager
    async def lifespan(api: FastAPI) -> AsyncIterator[None]:
        async with generations.running():
            yield

    api = FastAPI(
        title="Tokenwire", version=version("tokenwire"), lifespan=lifespan, redoc_url=None
    )
    api.state.generations = generations
    api.state.authenticator = authenticator
    for router in _ROUTERS:
        api.include_router(router)
    errors.add_handlers(api)
    bodies.add_schemas(api)
    if settings.cors_origins:
        api.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (refusal := origin_error(scope, settings)):
            await errors.error_response(refusal)(scope, receive, send)
        # Sockets skip FastAPI, whose layers would each be crossed once per token.
        elif scope["type"] == "websocket" and scope["path"] == "/v1/ws":
            await Connection(WebSocket(scope, receive, send), generations, authenticator).serve()
        else:
            await api(scope, receive, send)

    return app
