"""The bus as a gateway uses it. Any failure of Redis comes out as `RedisUnavailable`."""

from functools import cache
from typing import Any, NamedTuple

from pydantic_core import to_json

from tokenwire import limits
from tokenwire.bus import keys, scripts
from tokenwire.bus.account import Account
from tokenwire.bus.connection import connect_async, database_of
from tokenwire.bus.failures import RedisUnavailable as RedisUnavailable
from tokenwire.bus.failures import answer
from tokenwire.bus.log import Entry, entries_of
from tokenwire.bus.messages import RANKS, Task, Unwatched, WorkerInfo
from tokenwire.errors import TokenwireError, invalid
from tokenwire.protocol import encode
from tokenwire.request import Request
from tokenwire.settings import GatewaySettings

_ANONYMOUS = Account()
_PAGE = 512
_LIMIT_SETTINGS = {
    "queue": "max_queue",
    "open": "max_open_per_owner",
    "rate": "requests_per_minute",
}


class Progress(NamedTuple):
    state: str  # a protocol state, or "missing"
    seq: int
    position: int  # in the queue, from 1; 0 if not queued


class GatewayBus:
    """Creates, stops, watches and reads generations in Redis, for a gateway's event loop."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._limits = {
            "queue": settings.max_queue,
            "open": settings.max_open_per_owner or False,
            "rate": settings.requests_per_minute or False,
        }
        self._redis = connect_async(settings.redis)
        # Renewals and the sweep never wait behind readers.
        self._upkeep = connect_async(settings.redis)
        database = database_of(settings.redis)
        self._script = cache(
            lambda name: self._redis.register_script(scripts.source(name, database))
        )

    async def run(self, script: str, **arguments: Any) -> Any:
        """Call `lua/SCRIPT.lua`."""
        return await answer(self._script(script)(args=[to_json(arguments)]))

    async def _run_upkeep(self, script: str, **arguments: Any) -> Any:
        return await answer(self._script(script)(args=[to_json(arguments)], client=self._upkeep))

    async def create(
        self,
        model: str,
        requests: dict[str, Request],
        digest: str,
        unwatched: Unwatched,
        group: str | None = None,
        fields: dict[str, str] | None = None,
        account: Account = _ANONYMOUS,
    ) -> list[Task] | None:
        """Accept `requests`, keyed by address. None if this same call was accepted before.

        `group` is an address that stops them all. `fields` are stored in each record.
        """
        address, first = next(iter(requests.items()))
        stored, size = {}, 0
        for member, request in requests.items():
            stored[member] = request.model_dump_json(exclude_defaults=True, exclude={"id"})
            if (size := size + len(stored[member])) > limits.CALL_BYTES:
                message = f"a request times its choices may have at most {limits.CALL_BYTES} bytes"
                raise TokenwireError("too_large", message)
        outcome, *details = await self.run(
            "create",
            generations=[
                {
                    "address": address,
                    "request": request,
                    "accepted": encode("accepted", id=keys.id_of(address), seq=0, model=model),
                }
                for address, request in stored.items()
            ],
            model=model,
            digest=digest,
            limits=self._limits,
            group=group or False,
            fields=fields or {},
            account=account.arguments(),
            unwatched=unwatched,
            rank=RANKS[first.priority],
            timeout=_milliseconds(first.timeout or self._settings.timeout),
            retention=_milliseconds(self._settings.retention),
        )
        if outcome == "conflict":
            message = f"id: {keys.id_of(address)} is in use by a different request"
            raise TokenwireError("conflict", message, param="id")
        if outcome not in ("created", "exists"):
            raise self._refusal(outcome, details[0], len(requests), account)
        return _tasks(details[0]) if outcome == "created" else None

    def _refusal(self, limit: str, number: int, count: int, account: Account) -> TokenwireError:
        if limit not in self._limits:
            return account.refusal(limit, number, count)
        most = self._limits[limit]
        if count > most:  # no wait would help
            setting = _LIMIT_SETTINGS[limit]
            return invalid(f"n: {count} generations at once are more than {setting} ({most})", "n")
        if limit == "queue":
            message = f"the model's queue is full: {number} wait, and the limit is {most}"
            return TokenwireError("overloaded", message, retry_after=1)
        if limit == "open":
            message = f"you have {number} generations open, and the limit is {most}"
            return TokenwireError("rate_limited", message, retry_after=1)
        message = f"you are over the limit of {most} requests a minute"
        return TokenwireError("rate_limited", message, retry_after=number / 1000)

    async def stop(self, address: str) -> str | None:
        """The generation's state after the stop, or None if there is none."""
        state: str | None = await self.run("stop", address=address)
        return state

    async def watch(self, addresses: list[str]) -> tuple[list[Task], list[Progress]]:
        tasks, reports = await self._run_upkeep("watch", addresses=addresses)
        return _tasks(tasks), [Progress(*report) for report in reports]

    async def readmit(
        self, address: str, account: Account = _ANONYMOUS
    ) -> tuple[list[Task], Progress]:
        """`watch` for a new viewer, who is refused if a paused generation has no room."""
        reply = await self.run(
            "watch", addresses=[address], limits=self._limits, account=account.arguments()
        )
        if isinstance(reply[0], str):
            raise self._refusal(reply[0], reply[1], 1, account)
        return _tasks(reply[0]), Progress(*reply[1][0])

    async def sweep(self, workers: list[WorkerInfo]) -> list[Task]:
        models: dict[str, Any] = {}
        for worker in workers:
            if worker.serving:
                model = models.setdefault(worker.model, {"free": 0, "weights": {}})
                model["free"] += worker.free_slots
                model["weights"][worker.weights] = True
        return _tasks(await self._run_upkeep("sweep", models=models))

    async def workers(self) -> list[WorkerInfo]:
        return [WorkerInfo.parse(*found) for found in await self._run_upkeep("workers")]

    async def counters(self) -> dict[tuple[str, ...], int]:
        """The pool's metrics, by name, label and model."""
        fields = await answer(self._redis.hgetall(keys.METRICS))
        return {tuple(field.split(" ", 2)): int(value) for field, value in fields.items()}

    async def queue_depth(self, model: str) -> int:
        return int(await answer(self._redis.zcard(keys.QUEUE + model)))

    async def record(self, address: str, *fields: str) -> dict[str, str]:
        """Those of `fields` that the record has."""
        values = await self.run("record", address=address, fields=fields)
        return {name: value for name, value in zip(fields, values, strict=True) if value}

    async def page(self, address: str, first: int, last: int | None = None) -> list[Entry]:
        """Some of the log, from seq `first`."""
        end = "+" if last is None else last
        entries = await answer(self._redis.xrange(keys.LOG + address, first, end, count=_PAGE))
        return entries_of(address, entries)

    async def log(self, address: str, last: int) -> list[Entry]:
        """The log from its start to seq `last`, or as much of that as exists."""
        entries: list[Entry] = []
        while len(entries) <= last and (page := await self.page(address, len(entries), last)):
            if page[0].seq != len(entries):
                break
            entries += page
        return entries

    async def close(self) -> None:
        await self._redis.aclose()
        await self._upkeep.aclose()


def _tasks(rows: list[list[Any]]) -> list[Task]:
    return [Task(*row) for row in rows]


def _milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))
