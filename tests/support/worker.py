"""The real worker with a scriptable model."""

from tests.support.diffusion import Gate
from tests.support.scripts import ScriptedBackend
from tokenwire.logs import configure_logging
from tokenwire.settings import WorkerSettings
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.service.worker import serve


def main(options, scripts, step_seconds):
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
