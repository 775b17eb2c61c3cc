"""Keeps a worker's leases and its entry in the pool alive, for as long as its engine is."""

import logging
import os
import threading
from typing import Any

from tokenwire.bus.messages import LEASE_MS
from tokenwire.bus.server.failures import Outage
from tokenwire_workers.service.attempts import Attempts
from tokenwire_workers.service.celery_patches import stop_revoked

_INTERVAL = LEASE_MS / 5000

log = logging.getLogger(__name__)


class Heartbeat(threading.Thread):
    """The thread that renews leases, reports the load, and ends a worker whose engine hangs."""

    def __init__(self, attempts: Attempts[Any]) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._attempts = attempts
        self._info, self._settings = attempts.info, attempts.settings
        self._outage = Outage("the heartbeat")
        self._health_failed = False
        self._wake = threading.Event()

    def drain(self) -> None:
        self._info.draining = True
        self._wake.set()

    def stop(self) -> None:
        self._info.alive = False
        self._wake.set()
        if self.is_alive():
            self.join()
        self._beat()

    def run(self) -> None:
        try:
            while self._info.alive:
                self._exit_if_hung()
                self._beat()
                self._touch_health_file()
                self._wake.wait(_INTERVAL)
                self._wake.clear()
        except Exception:
            log.exception("the heartbeat has failed; exiting")
            os._exit(1)  # or it would hold its GPU, out of the pool

    def _exit_if_hung(self) -> None:
        if not self._attempts.engine.is_healthy(self._settings.hang_timeout):
            log.error("the engine is hung or broken; giving up its generations and exiting")
            self._info.alive = False
            self._beat()
            os._exit(1)  # a normal exit would wait for the tasks, which wait for the engine

    def _beat(self) -> None:
        info, attempts = self._info, self._attempts
        info.busy = len(attempts.claims[info.kind])
        attempts.update_info()
        with self._outage:
            for job, own in attempts.claims.items():
                tasks, wanted_elsewhere = attempts.bus.heartbeat(info, own.copy(), job)
                attempts.engine.release(wanted_elsewhere)
                attempts.send(tasks)
            stop_revoked(attempts.bus)

    def _touch_health_file(self) -> None:
        """It tells of this worker alone: a restart would not bring Redis back."""
        try:
            if self._settings.health_file:
                self._settings.health_file.touch()
            self._health_failed = False
        except OSError as error:
            if not self._health_failed:
                log.error("can't write the health file: %s", error)
            self._health_failed = True
