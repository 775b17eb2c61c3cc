"""Celery's way to Redis: kombu's transport, over the same connections as the bus."""

import json
import logging
from queue import Empty
from typing import Any

from kombu.transport import redis as kombu_redis

from tokenwire.bus.server.failures import FAILURES
from tokenwire.bus.server.primary import Primary

_KOMBUS_OWN = ("connection_class", "max_connections", "socket_timeout", "health_check_interval")
_POP_AT_ONCE = 256

log = logging.getLogger(__name__)


class _Channel(kombu_redis.Channel):  # type: ignore[misc]
    """kombu's own follows no `+switch-master`, and reads TLS and socket URLs in its own way."""

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        # Private, but the one place where kombu chooses how to connect; its Sentinel channel
        # builds on it too.
        ours = Primary.at(self.connection.client.password).pool_options()
        self.connection_class = ours["connection_class"]
        theirs = super()._connparams(asynchronous)
        return {"db": 0, **ours, **{name: theirs[name] for name in _KOMBUS_OWN}}


class Transport(kombu_redis.Transport):  # type: ignore[misc]
    Channel = _Channel

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        """kombu finds a subscription that has gone silent only in a worker's loop, not Flower's."""
        self.cycle.maybe_check_subclient_health()
        super().drain_events(connection, timeout)


class _BatchingChannel(_Channel):
    """kombu pops one task a round trip, while the slots that are kept for the others idle."""

    def basic_consume(self, queue: str, no_ack: bool, callback: Any, **options: Any) -> Any:
        def deliver(first: Any) -> None:
            callback(first)
            if queue in self.active_queues:  # broadcasts come by pub/sub
                for raw in self.client.rpop(queue, _POP_AT_ONCE) or ():
                    message = self.Message(json.loads(raw), channel=self)
                    if not no_ack:
                        self.qos.append(message, message.delivery_tag)
                    callback(message)

        return super().basic_consume(queue, no_ack, deliver, **options)


class WorkerTransport(Transport):
    Channel = _BatchingChannel

    def on_readable(self, fileno: int) -> None:
        """kombu lets whatever a malformed message raises end the worker."""
        handled: tuple[type[Exception], ...] = (Empty, *FAILURES, *self.connection_errors)
        try:
            super().on_readable(fileno)
        except handled:
            raise
        except Exception as error:
            log.error("dropped a message that Celery can't read (%s)", type(error).__name__)
