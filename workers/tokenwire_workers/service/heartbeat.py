"""Keeps a worker's leases and its entry in the pool alive, for as long as its engine is."""

import logging
import os
import threading
from collections.abc import Callable

from tokenwire.bus.messages import LEASE_MS, Task, WorkerInfo
from tokenwire.bus.server.failures import Outage
from tokenwire.bus.worker import WorkerBus
from tokenwire.settings import WorkerSettings
from tokenwire_workers.service.attempts import Attempts
from tokenwire_workers.service.celery_patches import stop_revoked
from tokenwire_workers.service.pieces import PieceAttempts

_INTERVAL = LEASE_MS / 5000

log = logging.getLogger(__name__)


class Heartbeat:
    """The thread that renews leases, reports the load, and ends a worker whose engine hangs."""

    def __init__(
        self,
        info: WorkerInfo,
        attempts: Attempts | PieceAttempts,
        bus: WorkerBus,
        send: Callable[[list[Task]], None],
        settings: WorkerSettings,
    ) -> None:
        self._info = info
        self._attempts = attempts
        self._bus = bus
        self._send = send
        self._outage = Outage("the heartbeat")
        self._hang_timeout = settings.hang_timeout
        self._health_file = settings.health_file
        self._health_failed = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def drain(self) -> None:
        self._attempts.draining = True
        self._wake.set()

    def stop(self) -> None:
        self._info.alive = False
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()
        self._beat()

    def _run(self) -> None:
        try:
            self._loop()
        except Exception:
            log.exception("the heartbeat has failed; exiting")
            os._exit(1)  # or it would hold its GPU, out of the pool

    def _loop(self) -> None:
        while self._info.alive:
            if not self._attempts.engine.is_healthy(self._hang_timeout):
                log.error("the engine is hung or broken; giving up its generations and exiting")
                self._info.alive = False
                self._beat()
                os._exit(1)  # a normal exit would wait for the tasks, which wait for the engine
            self._beat()
            self._touch_health_file()
            self._wake.wait(_INTERVAL)
            self._wake.clear()

    def _beat(self) -> None:
        info, claims = self._info, self._attempts.claims
        info.busy, info.draining = len(claims[info.kind]), self._attempts.draining
        self._attempts.describe(info)
        with self._outage:
            for job, own in claims.items():
                tasks, wanted_elsewhere = self._bus.heartbeat(info, own.copy(), job)
                self._attempts.engine.release(wanted_elsewhere)
                self._send(tasks)
            stop_revoked(self._bus)

    def _touch_health_file(self) -> None:
        """It tells of this worker alone: a restart would not bring Redis back."""
        try:
            if self._health_file:
                self._health_file.touch()
            self._health_failed = False
        except OSError as error:
            if not self._health_failed:
                log.error("can't write the health file: %s", error)
            self._health_failed = True
