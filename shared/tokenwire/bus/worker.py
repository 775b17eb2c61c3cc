"""The bus as a worker uses it. Calls block."""

import json
import logging
import threading
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from tokenwire.bus import keys, requests, scripts
from tokenwire.bus.connection import connect, database_of
from tokenwire.bus.messages import VERSION, Claim, Task, Update, WorkerInfo
from tokenwire.bus.writer import LogWriter
from tokenwire.logs import about

_SCRIPTS = ("claim", "place", "stop", "heartbeat", "workers", "record")
_CLAIMED = (
    *("version", "prompt_ids", "terms", "reply_format", "strikes"),
    *("request_id", "traceparent", "attempts", "waited"),
)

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
        self._large_answers = threading.Lock()

    def _run(self, script: str, **arguments: Any) -> Any:
        return self._scripts[script](args=[to_json(arguments)])

    def claim(self, address: str, fence: str, worker: str, weights: str) -> Claim | None:
        """`worker` is its id. None if the generation is not, or no longer, this worker's to run."""
        answer = self._run(
            "claim", address=address, fence=fence, worker=worker, weights=weights, fields=_CLAIMED
        )
        if answer is None:
            return None
        seq, own, shared, largest_context, values = answer
        if own is None:
            with self._large_answers:
                (own,) = self._run("record", address=address, fields=["request"], large=True)
        record = dict(zip(_CLAIMED, values, strict=True))
        events = self._writer.open(address, fence, seq)
        if events is None:
            return None
        try:
            request = requests.read(own or "", shared)
        except ValidationError as error:
            update = Update(address=address, fence=fence, after=seq, events=[], tokens=0, record=[])
            self._decline(update, int(record["version"] or 0), error)
            return None
        return Claim(
            address=address,
            fence=fence,
            seq=seq,
            request=request,
            prompt_ids=json.loads(record["prompt_ids"] or "null"),
            events=events,
            strikes=int(record["strikes"] or 0),
            reply_format=record["reply_format"] or "",
            request_id=record["request_id"],
            traceparent=record["traceparent"],
            terms=json.loads(record["terms"] or "{}"),
            attempt=int(record["attempts"]),
            waited_ms=int(record["waited"]),
            largest_context=largest_context,
        )

    def _decline(self, update: Update, version: int, error: ValidationError) -> None:
        """Leave a request that we can't read to a newer worker, or fail it if we are that one."""
        first = error.errors()[0]
        reason = f"{'.'.join(map(str, first['loc'])) or 'request'}: {first['msg']}"
        log.warning("can't be read: %s", reason, extra=about(keys.id_of(update["address"])))
        if version > VERSION:
            update["record"], update["release"] = ["min_version", version], True
        else:
            failure = {"code": "engine_error", "message": f"the worker can't read {reason}"}
            update["finish"], update["error"] = "error", json.dumps(failure)
        self.append([update])

    def place(self, model: str, address: str, fence: str) -> tuple[list[Task], bool]:
        """After an attempt: the tasks for the free slots, and whether that attempt gave way."""
        tasks, gave_way = self._run("place", model=model, address=address, fence=fence)
        return [Task(*row) for row in tasks], bool(gave_way)

    def append(self, updates: list[Update]) -> list[str]:
        """One outcome each: running, paused, queued, lost, or the finish reason."""
        return self._writer.append(updates)

    def stop(self, address: str) -> None:
        self._run("stop", address=address)

    def heartbeat(self, info: WorkerInfo, claims: dict[str, str]) -> tuple[list[Task], list[str]]:
        """`claims` maps fences to addresses. Returns tasks to send, and fences to hand over."""
        tasks, fences = self._run("heartbeat", info=info.model_dump_json(), claims=claims)
        return [Task(*row) for row in tasks], fences

    def workers(self) -> list[WorkerInfo]:
        return [WorkerInfo.parse(*found) for found in self._run("workers")]

    def close(self) -> None:
        self._writer.close()
        self._redis.close()
