"""Log output, the same for every process."""

import logging

from tokenwire.settings import Settings

# Below warnings these write a line per task or per frame, and frames hold prompts.
_TALKATIVE = ("celery", "kombu", "httpx", "httpx2", "httpcore", "numba", "uvicorn", "websockets")


def configure_logging(settings: Settings, role: str) -> None:
    logging.basicConfig(
        level=settings.log_level.upper(),
        format=f"%(asctime)s {role} %(levelname)s %(message)s",
        force=True,
    )
    for name in _TALKATIVE:
        logging.getLogger(name).setLevel(logging.WARNING)
