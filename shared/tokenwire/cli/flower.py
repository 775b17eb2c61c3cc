"""Runs Flower on Tokenwire's Celery app, whose keys have a prefix that Flower must know."""

import os

from tokenwire.bus.connection import check_redis
from tokenwire.bus.tasks import celery_app
from tokenwire.errors import SetupError, exit_on_setup_error
from tokenwire.listening import is_loopback, listen
from tokenwire.settings import Settings, load_settings


def check_flower(settings: Settings) -> None:
    if not (settings.flower_auth or is_loopback(settings.flower_host)):
        raise SetupError("Flower can shut workers down: set TOKENWIRE_FLOWER_AUTH=user:password")
    listen(settings.flower_host, settings.flower_port, "--flower-port").close()


def serve(settings: Settings) -> None:
    check_flower(settings)
    check_redis(settings.redis)
    if settings.flower_auth:
        os.environ["FLOWER_BASIC_AUTH"] = settings.flower_auth
    else:
        os.environ["FLOWER_UNAUTHENTICATED_API"] = "true"
    os.environ.setdefault("FLOWER_TASKS_COLUMNS", "uuid,state,result,received,runtime,worker")
    os.environ.setdefault("FLOWER_PURGE_OFFLINE_WORKERS", "600")
    app = celery_app(settings.redis)
    app.set_current()
    place = [f"--address={settings.flower_host}", f"--port={settings.flower_port}"]
    app.start(["--quiet", "flower", *place, "--logging=warning"])


if __name__ == "__main__":
    with exit_on_setup_error():
        serve(load_settings())
