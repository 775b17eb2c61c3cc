"""The bus as a worker uses it. Calls block."""

import json
import logging
from typing import Any

from pydantic_core import to_json

from tokenwire.bus import keys, scripts
from tokenwire.bus.connection import connect, database_of
from tokenwire.bus.messages import Claim, Update, WorkerInfo
from tokenwire.bus.writer import LogWriter
from tokenwire.logs import about
from tokenwire.request import Request

_SCRIPTS = ("claim", "stop", "heartbeat", "workers")

log = logging.getLogger(__name__)


class WorkerBus:
    """Claims generations, appends to their logs and renews their leases, for a worker."""

    def __init__(self, url: str) -> None:
        self._redis = connect(url)
        database = database_of(url)
        self._scripts = {
            name: self._redis.register_script(scripts.source(name, database)) for name in _SCRIPTS
        }
        self._writer = LogWriter(self._redis, database)

    def _run(self, script: str, **arguments: Any) -> Any:
        return self._scripts[script](args=[to_json(arguments)])

    def claim(self, address: str, fence: str, worker: str, weights: str) -> Claim | None:
        answer = self._run("claim", address=address, fence=fence, worker=worker, weights=weights)
        if answer is None:
            return None
        if answer == "other weights":
            log.warning(
                "left to a worker with the weights that began it", extra=about(keys.id_of(address))
            )
            return None
        seq, (request, prompt_ids, strikes) = answer
        events = self._writer.open(address, fence, seq)
        if events is None:
            return None
        return Claim(
            address=address,
            fence=fence,
            seq=seq,
            request=Request.model_validate_json(request),
            prompt_ids=json.loads(prompt_ids) if prompt_ids else None,
            events=events,
            strikes=int(strikes or 0),
        )

    def append(self, updates: list[Update]) -> list[str]:
        """One outcome each: running, paused, queued, lost, or the finish reason."""
        return self._writer.append(updates)

    def stop(self, address: str) -> None:
        self._run("stop", address=address)

    def heartbeat(self, info: WorkerInfo, claims: dict[str, str]) -> None:
        """`claims` maps fences to addresses."""
        described = info.model_dump_json()
        self._run("heartbeat", id=info.id, info=described, claims=claims, leaving=not info.alive)

    def workers(self) -> list[WorkerInfo]:
        return [WorkerInfo.parse(*found) for found in self._run("workers")]

    def close(self) -> None:
        self._writer.close()
        self._redis.close()
