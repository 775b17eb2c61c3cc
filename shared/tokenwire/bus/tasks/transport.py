"""Celery's way to Redis: kombu's transport, over the same connections as the bus."""

from typing import Any

from kombu.transport import redis as kombu_redis

from tokenwire.bus.server.primary import Primary

_KOMBUS_OWN = ("connection_class", "max_connections", "socket_timeout", "health_check_interval")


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
