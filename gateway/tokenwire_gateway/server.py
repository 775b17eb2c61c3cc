"""Runs the gateway's application on a socket, in one process or in several."""

import asyncio
import gc
import logging
import math
import resource
import socket
import sys
from contextlib import suppress

import uvicorn

from tokenwire import limits
from tokenwire.bus.server.connection import check_cells
from tokenwire.cli.child import Child, end_all, interrupt_on_signals, keep_running
from tokenwire.errors import exit_on_setup_error
from tokenwire.listening import http_url, listen
from tokenwire.logs import configure_logging
from tokenwire.settings import GatewaySettings, load_settings
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.app import create_app
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.web.protocols import HttpProtocol, SocketProtocol

_LAST_WORDS_SECONDS = 3  # after `drain_timeout`, in which open answers end with an error

log = logging.getLogger(__name__)


def serve(settings: GatewaySettings) -> None:
    configure_logging(settings, "gateway")
    settings.check_exposure()
    listener = listen(settings.host, settings.port)
    check_cells(settings.redis_urls)
    _allow_many_sockets()
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a socket waits for its buffer to drain, which a stalled reader never allows.
        timeout_ms = round(2 * settings.send_timeout * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    log.info("listening on %s", http_url(settings.host, settings.port))
    (_serve_here if settings.processes == 1 else _supervise)(settings, listener)


def _supervise(settings: GatewaySettings, listener: socket.socket) -> None:
    """Keep processes running that all accept from `listener`, so the loss of one refuses nobody.

    uvicorn's supervisor can't run our `Server`, and its processes outlive it if it is killed.
    """
    Authenticator(settings)  # wrong keys are told once, and end the start
    descriptor, children = listener.fileno(), []
    command = [sys.executable, "-P", "-m", __name__, str(descriptor)]
    interrupt_on_signals()
    with suppress(KeyboardInterrupt), listener:
        for number in range(1, settings.processes + 1):
            name = f"gateway process {number}"
            children.append(Child(name, command, settings.environment(), (descriptor,)))
        keep_running(children)
    end_all(children, settings.drain_timeout + 2 * _LAST_WORDS_SECONDS)


def _serve_here(settings: GatewaySettings, listener: socket.socket) -> None:
    logging.getLogger("uvicorn.error").addFilter(_is_news)
    generations = Generations(settings)

    class Server(uvicorn.Server):
        """Leaves when a background loop fails, and tells the open answers when their time is up."""

        failed = False

        async def on_tick(self, counter: int) -> bool:
            # The loops run in the lifespan. uvicorn would only log its failure, and go on serving.
            self.failed = self.lifespan.shutdown_failed
            return await super().on_tick(counter) or self.failed

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # uvicorn's own time limit would cut the calls off without a word.
            drain = 0 if self.failed else settings.drain_timeout
            asyncio.get_running_loop().call_later(drain, generations.drain_expired.set)
            await super().shutdown(sockets)

    config = uvicorn.Config(
        create_app(generations),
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
        timeout_graceful_shutdown=math.ceil(settings.drain_timeout) + _LAST_WORDS_SECONDS,
        access_log=False,
        log_config=None,
    )
    # A full collection stalls every stream: make them rare, and spare them the libraries.
    gc.freeze()
    gc.set_threshold(5000, 10, 100)
    sys.set_int_max_str_digits(640)  # the least allowed; parsing a number is quadratic in them
    server = Server(config)
    with suppress(KeyboardInterrupt):
        server.run([listener])
    if server.failed:
        log.critical("exiting, because a background loop failed")
        raise SystemExit(1)


def _is_news(record: logging.LogRecord) -> bool:
    """An answer breaks its connection on purpose by leaving its response unfinished."""
    return "without completing response" not in str(record.msg)


def _allow_many_sockets() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a limit that it doesn't grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


if __name__ == "__main__":  # one of the processes of `_supervise`
    with exit_on_setup_error():
        configure_logging(inherited := load_settings(GatewaySettings), "gateway")
        _serve_here(inherited, socket.socket(fileno=int(sys.argv[1])))
