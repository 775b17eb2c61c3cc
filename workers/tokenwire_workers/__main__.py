import os
from contextlib import suppress

from tokenwire.bus.server.connection import check_redis
from tokenwire.errors import SetupError, exit_on_setup_error
from tokenwire.logs import configure_logging
from tokenwire.pieces import name_of
from tokenwire.settings import WorkerSettings, load_settings

with exit_on_setup_error(), suppress(KeyboardInterrupt):
    settings = load_settings(WorkerSettings)
    if len(settings.model) > 1:
        raise SetupError(f"--model: a worker serves one model, got {', '.join(settings.model)}")
    settings.check_upstream()
    if settings.health_file and not os.access(settings.health_file.parent, os.W_OK):
        raise SetupError(f"TOKENWIRE_HEALTH_FILE: can't write in {settings.health_file.parent}")
    configure_logging(settings, "worker")
    check_redis(settings.redis)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the model's

    if settings.upstream:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is absent
    if settings.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    # These take seconds to import, which a wrong setting should not have to wait for.
    from tokenwire_workers.assembly import ServedModel
    from tokenwire_workers.embedding.recognition import kind_of
    from tokenwire_workers.service.worker import serve, serve_encoder

    if (kind := kind_of(settings.model[0])) == "generate":
        serve(settings, ServedModel(settings))
    elif settings.upstream:
        raise SetupError(f"--upstream: {settings.model[0]} is {name_of(kind)}; serve it without")
    else:
        from tokenwire_workers.embedding.model import Encoder

        serve_encoder(settings, Encoder(settings, kind))
