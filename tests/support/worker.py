"""The real worker with a scriptable model. Tests fork it from a process that has imported it."""

import os

from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401  (slow to import)

# A worker imports these when it needs them, which would be after the fork.
import tokenwire_workers.backends.choice
import tokenwire_workers.causal.decoder
import tokenwire_workers.diffusion.decoder  # noqa: F401
from tests.support.diffusion import Gate
from tests.support.scripts import ScriptedBackend
from tokenwire.logs import configure_logging
from tokenwire.settings import WorkerSettings
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.service.worker import serve


def main(options, scripts, log_path, step_seconds):
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    settings = WorkerSettings(_env_file=None, **options)
    configure_logging(settings, "worker")
    model = ServedModel(settings)
    decoder = model.decoder
    if not model.is_diffusion:
        # The product has no seam for a false model, and should not have one.
        def generation_of(sequence):
            return next(s.generation for s in decoder._states.values() if s.sequence is sequence)

        backend = ScriptedBackend(decoder._backend, scripts, generation_of, step_seconds)
        decoder._backend, guess = backend, decoder._guess
        decoder._guess = lambda state: [] if backend.paces(state.generation) else guess(state)
    else:
        Gate(scripts).guard(decoder)
    serve(settings, model)
