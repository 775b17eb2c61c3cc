"""The Celery side of the bus: one queue per model, one task per attempt at a generation."""

import secrets
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery

from tokenwire.bus import keys
from tokenwire.bus.messages import Task

TASK_NAME = "tokenwire.generate"
_PRIORITY_STEP = 3  # kombu keeps four lists per queue: 0, 3, 6 and 9


def celery_app(redis_url: str) -> Celery:
    app = Celery("tokenwire", set_as_current=False)
    app.conf.update(
        broker_url=_verified(redis_url),
        accept_content=["json"],
        task_ignore_result=True,
        # Leases recover lost work. Celery's own redelivery crashes a worker when Redis restarts.
        task_acks_late=False,
        broker_transport_options={
            "ack_emulation": False,
            "global_keyprefix": keys.CELERY,
            "socket_timeout": 5,
            "socket_connect_timeout": 2,
            "socket_keepalive": True,
            "health_check_interval": 5,
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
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


def _verified(redis_url: str) -> str:
    """Unlike redis-py, kombu trusts any certificate unless the URL says otherwise."""
    parts = urlsplit(redis_url)
    if parts.scheme != "rediss":
        return redis_url
    query = {"ssl_cert_reqs": "required"} | dict(parse_qsl(parts.query))
    query.setdefault("ssl_check_hostname", str(query["ssl_cert_reqs"] != "none").lower())
    return parts._replace(query=urlencode(query)).geturl()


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
