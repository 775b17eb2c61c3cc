"""Puts the gateway together."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from tokenwire.errors import TokenwireError
from tokenwire.tracing import exporting_spans
from tokenwire_gateway import playground
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.access.origins import origin_error
from tokenwire_gateway.api import embeddings, models, tokens
from tokenwire_gateway.api import generations as generation_routes
from tokenwire_gateway.api.anthropic import errors as anthropic_errors
from tokenwire_gateway.api.anthropic import messages
from tokenwire_gateway.api.openai import chat, completions, responses
from tokenwire_gateway.api.sockets import Socket
from tokenwire_gateway.api.ui_chat import routes as ui_chat
from tokenwire_gateway.api.websocket import Connection
from tokenwire_gateway.operations import admin, health, metrics, spans, status, usage
from tokenwire_gateway.streams.cells.cell import Loop
from tokenwire_gateway.streams.fairness import take_turn
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.web import bodies, errors
from tokenwire_gateway.web.dependencies import caller_of
from tokenwire_gateway.web.request_log import logged

_ROUTERS = (
    health.router,
    models.router,
    generation_routes.router,
    tokens.router,
    completions.router,
    chat.router,
    responses.router,
    ui_chat.router,
    messages.router,
    embeddings.router,
    status.router,
    usage.router,
    admin.router,
    metrics.router,
    playground.router,
)
_SOCKETS: dict[str, type[Socket]] = {
    "/v1/ws": Connection,
    "/v1/responses": responses.ResponseSocket,
}
_ERROR_SHAPES = {messages.router.prefix: anthropic_errors.error_body}
_EXPOSED_HEADERS = (
    "retry-after",
    "x-should-retry",
    "x-request-id",
    "request-id",
    "x-vercel-ai-ui-message-stream",
)


def create_app(generations: Generations) -> ASGIApp:
    settings = generations.settings
    authenticator = Authenticator(settings)

    @asynccontextmanager
    async def lifespan(api: FastAPI) -> AsyncIterator[None]:
        with exporting_spans("gateway") as traced:
            async with generations.cells.running(_upkeep(generations, authenticator, traced)):
                yield

    api = FastAPI(
        title="Tokenwire",
        version=version("tokenwire"),
        lifespan=lifespan,
        redoc_url=None,
        # FastAPI's own would record queries, which may hold a token, and exceptions' texts.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    api.state.generations = generations
    api.state.authenticator = authenticator
    api.state.scrape = metrics.scraper(generations, authenticator)
    for router in _ROUTERS:
        api.include_router(router)
    errors.add_handlers(api, _ERROR_SHAPES)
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
        if scope["type"] == "lifespan":
            return await api(scope, receive, send)
        with suppress(TokenwireError):  # only to know whose turn it takes; its route refuses it
            caller_of(HTTPConnection(scope), authenticator)
        await take_turn()
        if refusal := origin_error(scope, settings):
            await errors.refusal(scope["path"], _ERROR_SHAPES, refusal)(scope, receive, send)
        # Sockets skip FastAPI, whose layers would each be crossed once per token.
        elif scope["type"] == "websocket" and (dialect := _SOCKETS.get(scope["path"])):
            await dialect(WebSocket(scope, receive, send), generations, authenticator).serve()
        else:
            await api(scope, receive, send)
        return None

    return logged(app, socket_routes=tuple(_SOCKETS))


def _upkeep(generations: Generations, authenticator: Authenticator, traced: bool) -> Iterator[Loop]:
    """Reload the keys file, and send webhooks and spans, as far as these are configured."""
    buses = [cell.reports for cell in generations.cells.all]
    if traced:
        yield from map(spans.export_forever, buses)
    if keys_file := generations.settings.keys_file:
        from tokenwire_gateway.operations.webhooks import WebhookSender  # slow to import

        yield authenticator.reload_forever(keys_file)
        yield from (WebhookSender(bus, authenticator).send_forever() for bus in buses)
