"""Runs a loaded model as a Celery worker."""

import gc
import logging
import os
import secrets
import socket
import sys
import time
import warnings
from typing import Any

from celery import signals
from celery.exceptions import SecurityWarning

from tokenwire.bus.messages import Job, WorkerInfo
from tokenwire.bus.tasks.queues import TASK_PREFIX, TaskSender, celery_app, consume_own_queue
from tokenwire.bus.worker import WorkerBus
from tokenwire.settings import WorkerSettings
from tokenwire.tracing import exporting_spans
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.service.attempts import Attempts, GenerationFailed
from tokenwire_workers.service.celery_patches import (
    SteadyConsumer,
    ThreadTaskPool,
    handle_remote_control,
    is_text,
)
from tokenwire_workers.service.heartbeat import Heartbeat

log = logging.getLogger(__name__)


def serve(settings: WorkerSettings, model: ServedModel) -> None:
    name = settings.name or f"{socket.gethostname()}-{os.getpid()}"
    info = WorkerInfo(
        id=secrets.token_hex(8),
        name=name,
        model=model.name,
        weights=model.fingerprint,
        config=model.metadata.config_digest,
        device=model.device,
        backend=model.decoder.name,
        context=model.context,
        chat_template=model.text.has_chat_template,
        diffusion=model.is_diffusion,
        images=model.reads_images,
        aliases=settings.aliases,
        sampling=model.metadata.sampling_defaults,
        started=int(time.time()),
        slots=model.slots,
    )
    app, bus = celery_app(settings.redis), WorkerBus(settings.redis)
    consume_own_queue(app, info.id)
    app.conf.worker_disable_rate_limits = True  # a task that waits keeps its slot from others
    sender = TaskSender(app)
    attempts = Attempts(info, model, bus, sender.send, settings.outage_timeout)
    heartbeat = Heartbeat(info, attempts, model.decoder, bus, sender.send, settings)

    def add_task(job: Job) -> None:
        def run(address: str) -> dict[str, str | int]:
            if not is_text(address):
                raise GenerationFailed("the task holds no address")
            return attempts.run(job, address)

        app.task(name=TASK_PREFIX + job, throws=(GenerationFailed,))(run)

    def ready(**_: Any) -> None:
        heartbeat.start()
        gc.freeze()  # a full collection over the libraries would stall every stream
        log.info(
            "%s serves %s on %s: %s back end, %d slots, context of %d tokens, "
            "tool form %s, thinking form %s",
            *(name, info.model, info.device, info.backend, info.slots, info.context),
            *(model.text.tool_form, model.text.thinking_form),
        )

    for job in info.slots_by_job:
        add_task(job)
    signals.worker_ready.connect(ready)
    handle_remote_control(app, bus, heartbeat.drain)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # keeps Celery off our logging
    # Its advice for root is a flag of Celery's own command, which is not how this is started.
    warnings.simplefilter("ignore", SecurityWarning)
    # The engine asks for the GIL after every kernel, and must not wait the default 5 ms for it.
    sys.setswitchinterval(0.0005)
    worker = app.Worker(
        hostname=f"tokenwire@{name}",
        pool=ThreadTaskPool,
        consumer_cls=SteadyConsumer,
        concurrency=sum(info.slots_by_job.values()),
        without_mingle=True,
        without_gossip=True,
        quiet=True,
    )
    try:
        with exporting_spans("worker"):
            worker.start()
    finally:
        heartbeat.stop()
        sender.close()
    sys.exit(worker.exitcode)
