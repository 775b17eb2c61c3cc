"""Follows what the sentinels say of a primary."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

import redis

from tokenwire.bus.server.failures import FAILURES
from tokenwire.settings.redis_url import RedisUrl

Address = tuple[str, int]

# A sentinel names the new primary from its promotion on, a moment before it announces the switch.
_EVENTS = ("+promoted-slave", "+failover-state-reconf-slaves", "+switch-master")
_POLL_INTERVAL = 1.0  # events can be missed
_RETRY_INTERVAL = 0.5
_STRAGGLER_SECONDS = 0.2

log = logging.getLogger(__name__)


class _View(NamedTuple):
    epoch: int  # of its configuration, which each failover raises
    address: Address


class Sentinels:
    """Listens to every sentinel, each on a thread, and believes the one that is most up to date."""

    def __init__(
        self, url: RedisUrl, options: dict[str, Any], on_switch: Callable[[], None]
    ) -> None:
        """Blocks until a sentinel has named the primary, or each has failed to."""
        self._url = url
        self._options = options
        self._on_switch = on_switch
        self._primary: Address | None = None
        self._views: dict[Address, _View] = {}
        self._errors: dict[Address, Exception] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        asked: dict[Address, Future[None]] = {sentinel: Future() for sentinel in url.sentinels}
        for pair in asked.items():
            threading.Thread(target=self._follow, args=pair, name="sentinel", daemon=True).start()
        waiting = set(asked.values())
        while waiting and not self._primary:
            waiting = wait(waiting, return_when=FIRST_COMPLETED).not_done
        wait(waiting, _STRAGGLER_SECONDS)

    @property
    def primary(self) -> Address:
        """While no sentinel answers, the last that one named."""
        if not self._primary:
            errors = self._errors.copy().items()
            said = "; ".join(f"{host}:{port}: {error}" for (host, port), error in errors)
            raise redis.ConnectionError(f"no sentinel names the primary ({said})")
        return self._primary

    def close(self) -> None:
        self._closed.set()

    def _follow(self, sentinel: Address, asked: Future[None]) -> None:
        while not self._closed.is_set():
            try:
                with self._connect(sentinel) as client, client.pubsub() as events:
                    events.subscribe(*_EVENTS)
                    while not self._closed.is_set():
                        self._take(sentinel, self._ask(client))
                        _settle(asked)
                        events.get_message(timeout=_POLL_INTERVAL)
            except (*FAILURES, TypeError) as error:  # the last for an option that doesn't exist
                if self._primary and sentinel not in self._errors and not self._closed.is_set():
                    log.warning("the sentinel at %s:%d fails: %s", *sentinel, error)
                self._errors[sentinel] = error
                with self._lock:
                    self._views.pop(sentinel, None)
                _settle(asked)
            self._closed.wait(_RETRY_INTERVAL)

    def _connect(self, sentinel: Address) -> redis.Redis:
        """Sentinels may have no password, their own, or that of the servers."""

        def connect(**login: str | None) -> redis.Redis:
            place = {"host": sentinel[0], "port": sentinel[1], "db": 0}
            options: dict[str, Any] = {**self._options, **place, **login}
            client = redis.Redis.from_pool(redis.ConnectionPool(**options))
            client.ping()
            return client

        url = self._url
        try:
            return connect(username=url.sentinel_username, password=url.sentinel_password)
        except redis.AuthenticationError:
            if url.sentinel_password or not self._options.get("password"):
                raise
            return connect()

    def _ask(self, client: redis.Redis) -> _View:
        # In this order, so that a new epoch never comes with the old address.
        name = self._url.primary_name
        fields = client.execute_command("SENTINEL", "MASTER", name)
        host, port = client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)
        return _View(int(fields[fields.index("config-epoch") + 1]), (host, int(port)))

    def _take(self, sentinel: Address, view: _View) -> None:
        with self._lock:
            self._errors.pop(sentinel, None)
            self._views[sentinel] = view
            old = self._primary
            best = max(self._views.values(), key=lambda each: (each.epoch, each.address == old))
            self._primary = best.address
        if old and old != best.address:
            log.warning("Redis's primary has moved to %s:%d", *best.address)
            self._on_switch()


def _settle(asked: Future[None]) -> None:
    if not asked.done():
        asked.set_result(None)
