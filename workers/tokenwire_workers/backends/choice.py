"""Picks the fastest back end that can run a model."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress

from tokenwire.errors import SetupError
from tokenwire.settings import WorkerSettings
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.fused import Fused
from tokenwire_workers.backends.graphs import Graphed
from tokenwire_workers.backends.interface import Backend, Unsupported
from tokenwire_workers.backends.plain import Plain
from tokenwire_workers.loading.checkpoint import Checkpoint
from tokenwire_workers.loading.hardware import Hardware

log = logging.getLogger(__name__)


def choose_backend(
    checkpoint: Checkpoint,
    hardware: Hardware,
    settings: WorkerSettings,
    worst_step: Callable[[Backend], None],
) -> Backend:
    """It may lower `hardware.max_batch` to what suits the back end."""

    def tune(batched: Batched) -> None:
        from tokenwire_workers.backends import cuda_tuning  # which needs Triton

        cuda_tuning.tune(batched, hardware, metadata.context, worst_step)

    metadata = checkpoint.metadata
    requested, max_tokens = settings.backend, hardware.max_batch * metadata.context
    if hardware.int8 and requested not in ("auto", "fused"):
        raise SetupError(
            f"--quantize needs the fused back end, and TOKENWIRE_BACKEND is {requested}"
        )
    model = checkpoint.take_model()
    try:
        if requested == "fused" or hardware.int8:
            return Fused(model, hardware, max_tokens)
        if requested == "auto":
            with suppress(Unsupported):
                return Fused(model, hardware, max_tokens)
        if requested != "plain":
            batched = Batched(model, hardware, max_tokens, tune)
            if settings.cuda_graphs and batched.can_be_captured:
                return Graphed(batched, hardware.max_batch, metadata.context)
            return batched
    except Unsupported as reason:
        if hardware.int8:
            raise SetupError(
                f"--quantize needs the fused back end, which can't run {metadata.name}: {reason}"
            ) from None
        if requested != "auto":
            raise SetupError(
                f"the {requested} back end can't run {metadata.name}: {reason}"
            ) from None
        log.warning(
            "%s runs on the plain back end, one stream after another and with no prefix cache, "
            "since %s. For many streams, run it in vLLM or llama-server and use --upstream",
            *(metadata.name, str(reason)),
        )
        model = None  # it may have been taken apart
    if hardware.split_context:
        raise SetupError(
            f"TOKENWIRE_SPLIT_CONTEXT is for the batched back end, and {metadata.name} "
            "runs on the plain one"
        )
    gc.collect()  # or that one may still fill the device
    return Plain(model or checkpoint.take_model(), hardware, metadata.context)
