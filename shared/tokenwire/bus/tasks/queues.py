"""The Celery side of the bus: one queue per worker, one task per attempt at a generation."""

import logging
import secrets
from concurrent.futures import ThreadPoolExecutor

from celery import Celery
from kombu import Queue

from tokenwire.bus import keys
from tokenwire.bus.messages import Task
from tokenwire.bus.server.connection import broker_settings
from tokenwire.bus.server.failures import report
from tokenwire.bus.tasks.transport import WorkerTransport
from tokenwire.logs import about

TASK_PREFIX = "tokenwire."  # + the kind of job
_SENDERS = 8  # sending blocks for a round trip, and kombu's pool has ten connections

log = logging.getLogger(__name__)


def celery_app(redis_url: str) -> Celery:
    app = Celery("tokenwire", set_as_current=False)
    app.conf.update(
        **broker_settings(redis_url),
        accept_content=["json"],
        task_ignore_result=True,
        # Leases recover lost work. Celery's own redelivery crashes a worker when Redis restarts.
        task_acks_late=False,
        task_publish_retry_policy={"max_retries": 1, "interval_start": 0},
        # Placement counts the slots. With a limit of its own, Celery would notice a free thread
        # up to a second late.
        worker_prefetch_multiplier=0,
        worker_enable_prefetch_count_reduction=False,
        worker_send_task_events=True,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    return app


def consume_own_queue(app: Celery, worker_id: str) -> None:
    app.conf.task_queues = [_queue_of(worker_id)]
    app.conf.broker_transport = f"{WorkerTransport.__module__}:{WorkerTransport.__name__}"


def _queue_of(worker_id: str) -> Queue:
    """Not declared, since kombu would keep its binding in Redis for ever."""
    return Queue(keys.TASKS.removeprefix(keys.CELERY) + worker_id, no_declare=True)


def address_of(task_id: str) -> str:
    return task_id.rpartition(".")[0]


class TaskSender:
    """Sends the tasks that a script has placed, without holding up its caller."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._threads = [ThreadPoolExecutor(1, "tasks") for _ in range(_SENDERS)]

    def send(self, tasks: list[Task]) -> None:
        for task in tasks:
            # One thread for all of a worker's tasks keeps them in order.
            self._threads[hash(task.worker) % _SENDERS].submit(self._send, task)

    def close(self) -> None:
        """Waits for what is still to be sent: a lapsed reservation would bar its worker."""
        for thread in self._threads:
            thread.shutdown()

    def _send(self, task: Task) -> None:
        """The task holds the address alone: kombu may write a message to a temporary file."""
        log.debug("placed on worker %s", task.worker, extra=about(keys.id_of(task.address)))
        try:
            self._app.send_task(
                TASK_PREFIX + task.job,
                args=[task.address],
                task_id=f"{task.address}.{secrets.token_hex(4)}",
                queue=_queue_of(task.worker),
                # As Python writes them, so that a control character in a subject stays text.
                kwargsrepr=repr({"key": task.key, "user": task.subject, "model": task.model}),
                declare=[],
                ignore_result=True,
            )
        except Exception as error:  # kombu passes on whatever its transport raises
            report(error, "a task, which is left to the sweep")
