"""The Celery side of the bus: one queue per model, one task per attempt at a generation."""

import secrets

from celery import Celery

from tokenwire.bus.connection import broker_settings
from tokenwire.bus.messages import Task

TASK_NAME = "tokenwire.generate"
_PRIORITY_STEP = 3  # kombu keeps four lists per queue: 0, 3, 6 and 9


def celery_app(redis_url: str) -> Celery:
    app = Celery("tokenwire", set_as_current=False)
    app.conf.update(
        **broker_settings(redis_url),
        accept_content=["json"],
        task_ignore_result=True,
        # Leases recover lost work. Celery's own redelivery crashes a worker when Redis restarts.
        task_acks_late=False,
        task_publish_retry_policy={"max_retries": 1, "interval_start": 0},
        # Without these three a worker hoards twice as many tasks as it has slots.
        worker_prefetch_multiplier=1,
        worker_disable_prefetch=True,
        worker_enable_prefetch_count_reduction=False,
        worker_send_task_events=True,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    return app


def queue_name(model: str) -> str:
    return f"model:{model}"


def address_of(task_id: str) -> str:
    return task_id.rpartition(".")[0]


def send_task(app: Celery, task: Task) -> None:
    """Blocks. The task holds the address alone: kombu may write a message to a temporary file."""
    app.send_task(
        TASK_NAME,
        args=[task.address],
        task_id=f"{task.address}.{secrets.token_hex(4)}",
        queue=queue_name(task.model),
        priority=task.rank * _PRIORITY_STEP,
        ignore_result=True,
    )
