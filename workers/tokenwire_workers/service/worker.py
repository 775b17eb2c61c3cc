"""Runs a loaded model as a Celery worker."""

import gc
import logging
import os
import secrets
import socket
import sys
import time
import warnings
from typing import TYPE_CHECKING, Any, get_args

from celery import signals
from celery.exceptions import SecurityWarning

from tokenwire.bus.messages import WorkerInfo
from tokenwire.bus.tasks.queues import TASK_PREFIX, TaskSender, celery_app, consume_own_queue
from tokenwire.bus.worker import WorkerBus
from tokenwire.jobs import Job
from tokenwire.pieces import name_of, wrong_kind
from tokenwire.settings import WorkerSettings
from tokenwire.tracing import exporting_spans
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.service.attempts import Attempts, GenerationFailed, Summary
from tokenwire_workers.service.celery_patches import (
    SteadyConsumer,
    ThreadTaskPool,
    handle_remote_control,
    is_text,
)
from tokenwire_workers.service.generations import GenerationAttempts
from tokenwire_workers.service.heartbeat import Heartbeat
from tokenwire_workers.service.pieces import PieceAttempts

if TYPE_CHECKING:
    from tokenwire_workers.embedding.model import Encoder

log = logging.getLogger(__name__)


def serve(settings: WorkerSettings, model: ServedModel) -> None:
    _join_pool(
        settings,
        model,
        GenerationAttempts,
        f"tool form {model.text.tool_form}, thinking form {model.text.thinking_form}",
        config=model.metadata.config_digest,
        backend=model.decoder.name,
        context=model.context,
        chat_template=model.text.has_chat_template,
        diffusion=model.is_diffusion,
        images=model.reads_images,
        sampling=model.metadata.sampling_defaults,
    )


def serve_encoder(settings: WorkerSettings, model: "Encoder") -> None:
    facts = {"kind": model.kind, "context": model.reader.context, "chat_template": False}
    remarks = f"as {name_of(model.kind)}"
    _join_pool(settings, model, PieceAttempts, remarks, backend="encoder", **facts)


def _join_pool(
    settings: WorkerSettings,
    model: "ServedModel | Encoder",
    attempts_class: type[Attempts[Any]],
    remarks: str,
    **facts: Any,
) -> None:
    """`facts` are for the pool, and `remarks` for the log."""
    info = WorkerInfo(
        id=secrets.token_hex(8),
        name=settings.name or f"{socket.gethostname()}-{os.getpid()}",
        model=model.name,
        weights=model.fingerprint,
        device=str(model.device),
        aliases=settings.aliases,
        started=int(time.time()),
        slots=model.slots,
        **facts,
    )
    app, bus = celery_app(settings.redis), WorkerBus(settings.redis)
    consume_own_queue(app, info.id)
    app.conf.worker_disable_rate_limits = True  # a task that waits keeps its slot from others
    sender = TaskSender(app)
    attempts = attempts_class(info, model, bus, sender.send, settings)
    heartbeat = Heartbeat(attempts)

    def add_task(job: Job) -> None:
        def run(address: str) -> Summary:
            if not is_text(address):
                raise GenerationFailed("the task holds no address")
            if job != "count" and job != info.kind:  # it was queued before the model had a worker
                bus.fail(address, error := wrong_kind(info.model, info.kind, job))
                raise GenerationFailed(error.code)
            return attempts.run(job, address)

        app.task(name=TASK_PREFIX + job, throws=(GenerationFailed,))(run)

    def ready(**_: Any) -> None:
        heartbeat.start()
        gc.freeze()  # a full collection over the libraries would stall every stream
        gc.set_threshold(5000, 10, 100)  # above what a step holds, or every token would be scanned
        log.info(
            "%s serves %s on %s: %s back end, %d slots, context of %d tokens, %s",
            *(info.name, info.model, info.device, info.backend, info.slots, info.context, remarks),
        )

    for job in get_args(Job):
        add_task(job)
    signals.worker_ready.connect(ready)
    handle_remote_control(app, bus, heartbeat.drain)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # keeps Celery off our logging
    # Its advice for root is a flag of Celery's own command, which is not how this is started.
    warnings.simplefilter("ignore", SecurityWarning)
    # The engine asks for the GIL after every kernel, and must not wait the default 5 ms for it.
    sys.setswitchinterval(0.0005)
    worker = app.Worker(
        hostname=f"tokenwire@{info.name}",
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
