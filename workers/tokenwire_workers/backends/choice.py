"""Picks the fastest back end that can run a model."""

import logging
from collections.abc import Callable
from typing import Any

from tokenwire.errors import SetupError
from tokenwire.settings import Settings
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.interface import Backend, Unsupported
from tokenwire_workers.backends.plain import Plain
from tokenwire_workers.checkpoint import Checkpoint
from tokenwire_workers.hardware import Hardware

log = logging.getLogger(__name__)


def choose_backend(checkpoint: Checkpoint, hardware: Hardware, settings: Settings) -> Backend:
    most_tokens = hardware.max_batch * checkpoint.context
    builders: dict[str, Callable[[Any], Backend]] = {
        "batched": lambda model: Batched(model, hardware, most_tokens),
        "plain": lambda model: Plain(model, hardware),
    }
    for name, build in builders.items():
        if settings.backend in ("auto", name):
            try:
                return build(checkpoint.take_model())
            except Unsupported as reason:
                message = f"the {name} back end can't run {checkpoint.name}: {reason}"
            if settings.backend == name:
                raise SetupError(message)
            log.info("%s", message)
    raise AssertionError("the plain back end refuses nothing")
