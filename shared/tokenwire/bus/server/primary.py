"""Connections that go to the primary, and are all cut when it stops being one.

A primary that has been replaced keeps its connections. It takes writes that it will discard, and
later refuses them.
"""

import asyncio
import socket
import threading
import time
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import redis
import redis.asyncio.connection
import redis.connection

from tokenwire.bus.server.sentinels import Sentinels
from tokenwire.settings.redis_url import RedisUrl

TIMEOUT = 2.0
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": TIMEOUT,
    "socket_connect_timeout": TIMEOUT,
}
_CUT_INTERVAL = 1.0  # a server that stays read-only must get to say so


class _Connections:
    """All of this process's connections to one Redis."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[_Blocking | _Async] = weakref.WeakSet()
        self._lock = threading.Lock()

    def add(self, connection: "_Blocking | _Async") -> None:
        with self._lock:
            self._all.add(connection)

    def cut(self) -> None:
        """From any thread. Whoever uses one finds it broken, and connects again."""
        with self._lock:
            connections = list(self._all)
        for connection in connections:
            connection.cut()


class Primary:
    """The server that a URL leads to at the moment. A process has one for each URL."""

    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._connections = _Connections()
        self._cut_at = 0.0
        self._sentinels: Sentinels | None = None
        if url.sentinels:
            options = self._options(redis.connection) | {"decode_responses": True}
            self._sentinels = Sentinels(url, options, self._connections.cut)
            weakref.finalize(self, self._sentinels.close)

    @classmethod
    def at(cls, url: str) -> "Primary":
        return _BY_URL.get(url) or _BY_URL.setdefault(url, cls(RedisUrl.parse(url)))

    def pool_options(self, *, is_async: bool = False) -> dict[str, Any]:
        """The arguments of a redis-py connection pool."""
        options = self._options(redis.asyncio.connection if is_async else redis.connection)
        following = _mixed(_Async if is_async else _Blocking, options["connection_class"])
        return options | {"connection_class": following, "primary": self}

    def aim(self, connection: Any) -> None:
        if self._sentinels:
            connection.host, connection.port = self._sentinels.primary

    def enlist(self, connection: Any) -> None:
        self._connections.add(connection)
        if self._sentinels and (connection.host, connection.port) != self._sentinels.primary:
            connection.cut()  # the switch came while it was connecting

    def turned_read_only(self) -> None:
        """A name or a proxy may lead elsewhere by now."""
        if time.monotonic() - self._cut_at > _CUT_INTERVAL:
            self._cut_at = time.monotonic()
            self._connections.cut()

    def _options(self, library: Any) -> dict[str, Any]:
        options: dict[str, Any] = library.parse_url(self._url.direct)
        tcp = {} if "path" in options else {"socket_keepalive": True}
        return {"connection_class": library.Connection, **_OPTIONS, **tcp, **options}


_BY_URL: weakref.WeakValueDictionary[str, Primary] = weakref.WeakValueDictionary()


# These two go before one of redis-py's connection classes. `_connect` is the method that it has
# its own subclasses fill in, and the only way to the socket.
class _Blocking:
    """Makes a blocking connection follow its `Primary`."""

    def __init__(self, *, primary: Primary, **options: Any) -> None:
        super().__init__(**options)
        self._primary = primary

    def _connect(self) -> socket.socket:
        self._primary.aim(self)
        line: socket.socket = super()._connect()  # type: ignore[misc]
        self._line = line
        self._primary.enlist(self)
        return line

    def cut(self) -> None:
        with suppress(OSError):
            # A TLS socket's own method would pull its state from under a thread that is reading.
            socket.socket.shutdown(self._line, socket.SHUT_RDWR)

    def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().read_response(*arguments, **options)  # type: ignore[misc]
        except redis.ReadOnlyError:
            self.cut()
            self._primary.turned_read_only()
            raise


class _Async:
    """Makes an event loop's connection follow its `Primary`."""

    def __init__(self, *, primary: Primary, **options: Any) -> None:
        super().__init__(**options)
        self._primary = primary

    async def _connect(self) -> None:
        self._primary.aim(self)
        await super()._connect()  # type: ignore[misc]
        self._line = (asyncio.get_running_loop(), self._writer.transport)  # type: ignore[attr-defined]
        self._primary.enlist(self)

    def cut(self) -> None:
        loop, transport = self._line
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: transport.is_closing() or transport.abort())

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().read_response(*arguments, **options)  # type: ignore[misc]
        except redis.ReadOnlyError:
            self.cut()
            self._primary.turned_read_only()
            raise


@cache
def _mixed(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})
