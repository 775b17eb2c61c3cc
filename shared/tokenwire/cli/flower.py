"""Runs Flower on Tokenwire's Celery app, whose keys have a prefix that Flower must know."""

import os
from contextlib import suppress
from typing import Any

from tokenwire.bus.server.connection import check_redis, connect_async
from tokenwire.bus.tasks.queues import celery_app
from tokenwire.bus.worker import WorkerBus
from tokenwire.errors import SetupError, exit_on_setup_error
from tokenwire.listening import is_loopback, listen
from tokenwire.logs import configure_logging
from tokenwire.settings import FlowerSettings, load_settings


def check_flower(settings: FlowerSettings) -> None:
    if not (settings.flower_auth or is_loopback(settings.flower_host)):
        raise SetupError("Flower can shut workers down: set TOKENWIRE_FLOWER_AUTH=user:password")
    listen(settings.flower_host, settings.flower_port, "--flower-port").close()


def serve(settings: FlowerSettings) -> None:
    check_flower(settings)
    configure_logging(settings, "flower")
    check_redis(settings.redis)
    # Only this process needs these, and `up` may be installed without them.
    from flower import command, views
    from flower.app import Flower
    from flower.utils.broker import RedisBase
    from tornado.ioloop import PeriodicCallback
    from tornado.web import ErrorHandler

    from tokenwire.cli.flower_tasks import REVIEW_MS, Controls, Reviewer

    class Guarded(Flower):  # type: ignore[misc]
        """Flower that refuses requests from other sites."""

        def find_handler(self, request: Any, **more: Any) -> Any:
            """Without a password, Flower obeys any web page that the operator has open."""
            origin = request.headers.get("Origin", f"://{request.host}").partition("://")[2]
            local = origin == request.host and is_loopback(request.host_name.strip("[]"))
            if settings.flower_auth or local:
                return super().find_handler(request, **more)
            return self.get_handler_delegate(request, ErrorHandler, {"status_code": 403})

    class Queues(RedisBase):  # type: ignore[misc]
        """Measures queues over the bus's connections. Flower's own know only plain URLs."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self.redis = connect_async(settings.redis)

    views.Broker = Queues  # Flower has no setting for it
    if settings.flower_auth:
        os.environ["FLOWER_BASIC_AUTH"] = settings.flower_auth
    else:
        os.environ["FLOWER_UNAUTHENTICATED_API"] = "true"
    os.environ.update(FLOWER_ADDRESS=settings.flower_host, FLOWER_PORT=str(settings.flower_port))
    os.environ.setdefault(
        "FLOWER_TASKS_COLUMNS", "uuid,state,kwargs,result,received,runtime,worker"
    )
    os.environ.setdefault("FLOWER_PURGE_OFFLINE_WORKERS", "600")
    command.apply_env_options()
    command.extract_settings()
    celery, bus = celery_app(settings.redis), WorkerBus(settings.redis)
    celery.control = Controls(celery, bus)
    app = Guarded(capp=celery, options=command.options, **command.settings)
    PeriodicCallback(Reviewer(app, bus).review, REVIEW_MS).start()
    app.start_http_server()
    with suppress(KeyboardInterrupt):
        app.start()


if __name__ == "__main__":
    with exit_on_setup_error():
        serve(load_settings(FlowerSettings))
