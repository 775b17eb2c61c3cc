"""Runs the gateway's application on a socket."""

import asyncio
import gc
import logging
import math
import resource
import socket
import sys
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenwire import limits
from tokenwire.bus.server.connection import check_cells
from tokenwire.listening import http_url, listen
from tokenwire.logs import configure_logging
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.app import create_app
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.web.protocols import HttpProtocol, SocketProtocol

log = logging.getLogger(__name__)


def serve(settings: GatewaySettings) -> None:
    configure_logging(settings, "gateway")
    logging.getLogger("uvicorn.error").addFilter(_is_news)
    settings.check_exposure()
    listener = listen(settings.host, settings.port)
    check_cells(settings.redis_urls)
    _allow_many_sockets()
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a socket waits for its buffer to drain, which a stalled reader never allows.
        timeout_ms = round(2 * settings.send_timeout * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    generations = Generations(settings)

    app = _Supervised(create_app(generations))

    class Server(uvicorn.Server):
        """Leaves when a background loop fails, and tells the open answers when their time is up."""

        async def on_tick(self, counter: int) -> bool:
            return await super().on_tick(counter) or app.failed

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # uvicorn's own time limit would cut the calls off without a word.
            drain = 0 if app.failed else settings.drain_timeout
            asyncio.get_running_loop().call_later(drain, generations.drain_expired.set)
            await super().shutdown(sockets)

    config = uvicorn.Config(
        app,
        lifespan="on",
        loop="uvloop",
        http=HttpProtocol,
        ws=SocketProtocol,
        ws_max_size=limits.REQUEST_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=10,
        ws_ping_timeout=settings.send_timeout,
        backlog=4096,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=math.ceil(settings.drain_timeout) + 3,
        access_log=False,
        log_config=None,
    )
    # A full collection stalls every stream: make them rare, and spare them the libraries.
    gc.freeze()
    gc.set_threshold(5000, 10, 100)
    sys.set_int_max_str_digits(640)  # the least allowed; parsing a number is quadratic in them
    log.info("listening on %s", http_url(settings.host, settings.port))
    with suppress(KeyboardInterrupt):
        Server(config).run([listener])
    if app.failed:
        log.critical("exiting, because a background loop failed")
        raise SystemExit(1)


class _Supervised:
    """Notices an exception in the application's lifespan, where its background loops run.

    uvicorn would log it and go on serving, with no stream able to move.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.failed = False
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception:
            self.failed |= scope["type"] == "lifespan"
            raise


def _is_news(record: logging.LogRecord) -> bool:
    """An answer breaks its connection on purpose by leaving its response unfinished."""
    return "without completing response" not in str(record.msg)


def _allow_many_sockets() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a limit that it doesn't grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
