"""Runs the gateway's application on a socket."""

import asyncio
import gc
import logging
import math
import resource
import socket
from contextlib import suppress

import uvicorn

from tokenwire import limits
from tokenwire.bus.connection import check_redis
from tokenwire.listening import http_url, listen
from tokenwire.logs import configure_logging
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.app import create_app
from tokenwire_gateway.streams.generations import Generations

log = logging.getLogger(__name__)


def serve(settings: GatewaySettings) -> None:
    configure_logging(settings, "gateway")
    settings.check_exposure()
    listener = listen(settings.host, settings.port)
    check_redis(settings.redis)
    _allow_many_sockets()
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a socket waits for its buffer to drain, which a stalled reader never allows.
        timeout_ms = round(2 * settings.send_timeout * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    generations = Generations(settings)

    class Server(uvicorn.Server):
        """Tells the open answers when their time to drain is up."""

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # uvicorn's own time limit would cut the calls off without a word.
            loop = asyncio.get_running_loop()
            loop.call_later(settings.drain_timeout, generations.drain_expired.set)
            await super().shutdown(sockets)

    config = uvicorn.Config(
        create_app(generations),
        loop="uvloop",
        ws="websockets-sansio",
        ws_max_size=limits.MESSAGE_BYTES,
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
    log.info("listening on %s", http_url(settings.host, settings.port))
    with suppress(KeyboardInterrupt):
        Server(config).run([listener])


def _allow_many_sockets() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a limit that it doesn't grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
