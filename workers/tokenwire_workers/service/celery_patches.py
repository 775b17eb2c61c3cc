"""Where Celery's worker is bent to fit: its remote controls (Flower's buttons), its retries."""

import logging
from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps, signals
from celery.concurrency.thread import TaskPool
from celery.worker import state
from celery.worker.consumer import Consumer

from tokenwire.bus.server.failures import Outage, report
from tokenwire.bus.tasks.queues import address_of
from tokenwire.bus.worker import WorkerBus

log = logging.getLogger(__name__)


class ThreadTaskPool(TaskPool):  # type: ignore[misc]
    """Celery's pool of threads, made safe for a revoke with `terminate`."""

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        """Celery's own raises. A thread can't be killed, but its generation can be stopped."""


class SteadyConsumer(Consumer):  # type: ignore[misc]
    """Celery's consumer, which keeps its queue and is back within 0.5 s of Redis's return."""

    def ensure_connected(self, connection: Any) -> Any:
        """Celery backs off for up to 30 s, in which a worker would look ready and take nothing."""
        steps = {"interval_start": 0.1, "interval_step": 0.1, "interval_max": 0.5}
        connection.ensure_connection(
            lambda error, _: report(error, "Celery"), callback=state.maybe_shutdown, **steps
        )
        return super().ensure_connected(connection)

    def cancel_task_queue(self, queue: str) -> None:
        """The worker would stay in the pool, and take none of the work that it is given."""
        log.warning("a worker needs its queue, and keeps it; shut the worker down instead")


def handle_remote_control(app: Celery, bus: WorkerBus, drain: Callable[[], None]) -> None:
    def revoked(request: Any, **_: Any) -> None:
        # Otherwise the generation would be placed again.
        with Outage("a revoke"):
            bus.stop(address_of(request.id))

    class DrainStep(bootsteps.StartStopStep):  # type: ignore[misc]
        """Starts the drain when Celery begins to shut down."""

        def close(self, worker: Any) -> None:
            """A shutdown from afar sends no signal, but closes the steps before it waits."""
            drain()

    app.steps["worker"].add(DrainStep)
    signals.task_revoked.connect(revoked, weak=False)
    signals.worker_shutting_down.connect(lambda **_: drain(), weak=False)


def stop_revoked(bus: WorkerBus) -> None:
    """A revoke without `terminate` does nothing to a running task but put it in this set."""
    if state.revoked:
        for task_id in list(state.requests):
            if task_id in state.revoked and is_text(task_id):
                bus.stop(address_of(task_id))


def is_text(value: object) -> bool:
    """Anything can be in a task's message, and the heartbeat must be able to send it to Redis."""
    return isinstance(value, str) and value.isprintable()
