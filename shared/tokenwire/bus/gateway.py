"""The bus as a gateway uses it. Any failure of Redis comes out as `RedisUnavailable`."""

import asyncio
import secrets
import time
from collections import deque
from contextlib import nullcontext, suppress
from functools import cache
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import redis.asyncio
from pydantic_core import to_json

from tokenwire.bus import keys, scripts
from tokenwire.bus.account import Account
from tokenwire.bus.connection import TIMEOUT, connect_async, database_of
from tokenwire.bus.failures import RedisUnavailable, answer
from tokenwire.bus.log import Entry, entries_of
from tokenwire.bus.messages import RANKS, Task, Unwatched, WorkerInfo
from tokenwire.bus.requests import store
from tokenwire.bus.stalls import Stalls
from tokenwire.errors import TokenwireError, TooManyOpen, invalid, unavailable
from tokenwire.request import Request
from tokenwire.settings import GatewaySettings

_ANONYMOUS = Account()
_CREATE_TRIES = 3
_SWEEPS_AT_ONCE = 5
_WITHDRAWALS = 100  # in one sweep
_ASK_FIRST_BYTES = 2**16  # to refuse more would cost Redis more than being asked twice
_SHORT_OF_CPU = "this gateway is short of CPU"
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
        self.settings = settings
        self._limits = {
            "queue": settings.max_queue,
            "open": settings.max_open_per_owner or False,
            "rate": settings.requests_per_minute or False,
        }
        self._redis = connect_async(settings.redis)
        # Renewals and the sweep never wait behind readers.
        self._upkeep = connect_async(settings.redis)
        self._clock_offset = 0  # Redis's clock less our monotonic one, in ms
        self._refused: deque[dict[str, Any]] = deque(maxlen=10_000)  # calls to withdraw
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._stalls = Stalls()
        database = database_of(settings.redis)
        self._script = cache(
            lambda name: self._redis.register_script(scripts.source(name, database))
        )

    async def run(self, script: str, *texts: Any, **arguments: Any) -> Any:
        """Call `lua/SCRIPT.lua`."""
        return await self._call(self._redis, script, [to_json(arguments), *texts])

    async def _run_upkeep(self, script: str, **arguments: Any) -> Any:
        return await self._call(self._upkeep, script, [to_json(arguments)])

    async def _call(self, client: redis.asyncio.Redis, script: str, arguments: list[Any]) -> Any:
        stalled = self._stalls.seconds()
        try:
            return await answer(self._script(script)(args=arguments, client=client))
        except RedisUnavailable as error:
            if isinstance(error.cause, redis.TimeoutError) and self._has_stalled(stalled):
                error.message = unavailable(_SHORT_OF_CPU).message
            raise

    def _has_stalled(self, since: float) -> bool:
        return self._stalls.seconds() - since > TIMEOUT / 2

    def _turn_of(self, address: str) -> asyncio.Lock:
        """A key's large calls go one at a time, so that they can't fill Redis's buffers."""
        return self._turns.setdefault(keys.tenant_of(address), asyncio.Lock())

    async def create(
        self,
        model: str,
        requests: dict[str, Request],
        digest: str,
        unwatched: Unwatched,
        group: str | None = None,
        fields: dict[str, str] | None = None,
        account: Account = _ANONYMOUS,
        conversation: int = 0,
    ) -> list[Task] | None:
        """Accept `requests`, keyed by address. None if this same call was accepted before.

        `group` is an address that stops them all. `fields` are stored in each record. A lone
        request's last `conversation` messages are kept once for all that begin with them.
        """
        address, first = next(iter(requests.items()))
        rank, best = RANKS[first.priority], account.max_priority
        call = {"call": secrets.token_hex(8), "addresses": list(requests), "group": group or False}
        stored = store(model, requests, fields or {}, conversation)
        texts = [to_json(stored.body), *stored.texts]
        # A group's choices each get a copy of the fields.
        size = sum(map(len, texts)) + (len(requests) - 1) * sum(map(len, (fields or {}).values()))
        arguments = {
            "address": address,
            "count": len(requests),
            "bytes": size,
            "cuts": stored.cuts,
            "model": model,
            "digest": digest,
            "limits": self._limits,
            "group": group or False,
            "account": account.arguments(),
            "unwatched": unwatched,
            "rank": rank,
            "class": max(rank, RANKS[best]) if best else RANKS["normal"],
            "timeout": _milliseconds(first.timeout or self.settings.timeout),
            "retention": _milliseconds(self.settings.retention),
            "call": call["call"],
        }
        try:
            async with self._turn_of(address) if size > scripts.LARGE_BYTES else nullcontext():
                outcome = "admitted"
                if size > _ASK_FIRST_BYTES:
                    outcome, *details = await self._create_in_time(arguments, [])
                if outcome == "admitted":
                    outcome, *details = await self._create_in_time(arguments, texts)
        except RedisUnavailable:
            self._refused.append(call)  # it may have been accepted, and only the answer lost
            raise
        if outcome == "conflict":
            message = f"id: {keys.id_of(address)} is in use by a different request"
            raise TokenwireError("conflict", message, param="id")
        if outcome not in ("created", "exists"):
            raise self._refusal(outcome, details[0], len(requests), account, size)
        return _tasks(details[0]) if outcome == "created" else None

    async def _create_in_time(self, arguments: dict[str, Any], texts: list[bytes]) -> list[Any]:
        """Redis drops a call that it reads only when we may have stopped waiting for it."""

        def not_after() -> int:
            return _milliseconds(time.monotonic() + TIMEOUT * 0.75) + self._clock_offset

        stalled = self._stalls.seconds()
        for _ in range(_CREATE_TRIES):
            sent = time.monotonic()
            reply: list[Any] = await self.run("create", not_after, *texts, **arguments)
            if reply[0] != "late":
                return reply
            self._set_clock(reply[1], sent)
        is_ours = self._has_stalled(stalled)
        raise unavailable(_SHORT_OF_CPU if is_ours else "Redis answers too slowly")

    def _set_clock(self, redis_time: int, sent: float) -> None:
        """An answer that we were slow to read says little, and leaves a better guess alone."""
        least = redis_time - _milliseconds(time.monotonic())
        if not least <= self._clock_offset <= redis_time - _milliseconds(sent):
            self._clock_offset = least

    def _refusal(
        self, limit: str, number: int, count: int, account: Account, size: int = 0
    ) -> TokenwireError:
        if limit not in self._limits:
            return account.refusal(limit, number, count, size)
        most = self._limits[limit]
        if count > most:  # no wait would help
            setting = _LIMIT_SETTINGS[limit]
            return invalid(f"n: {count} generations at once are more than {setting} ({most})", "n")
        if limit == "queue":
            message = f"the model's queue is full: {number} wait, and the limit is {most}"
            return TokenwireError("overloaded", message, retry_after=1)
        if limit == "open":
            return TooManyOpen(f"you have {number} generations open, and the limit is {most}")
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

    async def sweep(self) -> list[Task]:
        """Goes on for a few calls while more is due, unless tasks are waiting to be sent."""
        patience = _milliseconds(self.settings.outage_timeout)
        for _ in range(_SWEEPS_AT_ONCE):
            refused, sent = list(islice(self._refused, _WITHDRAWALS)), time.monotonic()
            tasks, redis_time, is_behind = await self._run_upkeep(
                "sweep", patience=patience, refused=refused
            )
            self._set_clock(redis_time, sent)
            for call in refused:
                with suppress(ValueError):  # a flood of newer ones has pushed it out
                    self._refused.remove(call)
            if tasks or not is_behind:
                break
        return _tasks(tasks)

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
        if values is None:
            async with self._turn_of(address):
                values = await self.run("record", address=address, fields=fields, large=True)
        return {name: value for name, value in zip(fields, values, strict=True) if value}

    async def page(self, address: str, first: int, last: int | None = None) -> list[Entry]:
        """Some of the log, from seq `first`."""
        end = "+" if last is None else last
        page = await self.run("page", address=address, first=first, last=end)
        pairs = zip(page[::2], page[1::2], strict=True)
        return entries_of(address, ((id, {"event": event}) for id, event in pairs))

    async def log(self, address: str, last: int) -> list[Entry]:
        """The log from its start to seq `last`, or as much of that as exists."""
        entries: list[Entry] = []
        while len(entries) <= last and (page := await self.page(address, len(entries), last)):
            if page[0].seq != len(entries):
                break
            entries += page
        return entries

    async def close(self) -> None:
        self._stalls.close()
        await self._redis.aclose()
        await self._upkeep.aclose()


def _tasks(rows: list[list[Any]]) -> list[Task]:
    return [Task(*row) for row in rows]


def _milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))
