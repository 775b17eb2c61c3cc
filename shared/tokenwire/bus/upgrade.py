"""Keeps this version from running beside workers that know nothing of placement."""

import time
from contextlib import closing

from tokenwire.bus.failures import persist
from tokenwire.bus.scripts import LEASE_MS
from tokenwire.bus.worker import WorkerBus
from tokenwire.errors import SetupError


def check_no_old_worker(url: str) -> None:
    # One that was killed a moment ago looks alive until its heartbeat lapses.
    give_up = time.monotonic() + LEASE_MS / 1000 + 0.5
    with closing(WorkerBus(url)) as bus:
        while old := _old_workers(bus):
            if time.monotonic() > give_up:
                raise SetupError(
                    f"workers of release 1225521 are still running ({', '.join(old)}): stop them "
                    "and its gateways first; their streams resume on this version"
                )
            time.sleep(0.1)


def _old_workers(bus: WorkerBus) -> list[str]:
    """It waits out an outage, which must not cost a worker the model that it has just loaded."""
    workers = persist(bus.workers, patience=0, is_leaving=lambda: False) or []
    return sorted(worker.name for worker in workers if worker.alive and worker.version == 0)
