"""Accepts jobs, or says which limit is in the way."""

import secrets
import time
from collections import deque
from contextlib import nullcontext
from itertools import chain
from typing import Any

from pydantic_core import to_json

from tokenwire.bus import keys
from tokenwire.bus.accounts import limits
from tokenwire.bus.accounts.account import Account
from tokenwire.bus.lifecycle.images import upload
from tokenwire.bus.lifecycle.requests import Stored, store
from tokenwire.bus.messages import LARGE_BYTES, RANKS, Task, Unwatched
from tokenwire.bus.server.clients import SHORT_OF_CPU, AsyncClient
from tokenwire.bus.server.failures import RedisUnavailable, answer
from tokenwire.bus.server.primary import TIMEOUT
from tokenwire.errors import TokenwireError, invalid, unavailable
from tokenwire.jobs import Job, lane_of
from tokenwire.limits import CHOICE_IMAGES
from tokenwire.pieces import Piece
from tokenwire.request import Priority, Request

_TRIES = 3
_UNCOLLECTED_MS = 30_000  # how long a piece's result waits for a gateway that has stalled or died
_CHOSEN_MS = 10_000  # by then the job is there to be found
_ASK_FIRST_BYTES = 2**16  # to refuse more would cost Redis more than being asked twice


class Creator:
    """Sees to it that no job runs whose caller was told that the call had failed."""

    def __init__(self, client: AsyncClient) -> None:
        self.failed_calls: deque[dict[str, Any]] = deque(maxlen=10_000)  # the sweep withdraws them
        self._client = client
        self._clock_offset = 0  # Redis's clock less our monotonic one, in ms

    async def create(
        self,
        model: str,
        requests: dict[str, Request],
        digest: str,
        unwatched: Unwatched,
        group: str | None = None,
        fields: dict[str, str] | None = None,
        account: Account = Account(),
        conversation: int = 0,
        job: Job = "generate",
    ) -> list[Task] | None:
        """Accept `requests`, keyed by address. None if this same call was accepted before.

        `group` is an address that stops them all. `fields` are stored in each record. A lone
        request's last `conversation` messages are kept once for all that begin with them.
        """
        first = next(iter(requests.values()))
        settings, count, fields = self._client.settings, len(requests), fields or {}
        images = first.images  # a call's choices have the same messages
        if images:
            fields = fields | {"images": " ".join(images)}
        if count * len(images) > CHOICE_IMAGES:
            raise invalid(f"n: times the number of images, may be at most {CHOICE_IMAGES}", "n")
        stored = store(model, requests, fields, conversation)
        terms = {
            "digest": digest,
            "group": group or False,
            "unwatched": unwatched,
            "timeout": milliseconds(first.timeout or settings.timeout),
            "retention": milliseconds(settings.retention_for(unwatched == "run")),
        }
        copies = (count - 1) * sum(map(len, fields.values()))
        return await self._accept(
            model, job, stored, first.priority, account, terms, images, copies
        )

    async def create_piece(
        self,
        model: str,
        address: str,
        piece: Piece,
        priority: Priority,
        account: Account,
        fields: dict[str, str],
    ) -> list[Task] | None:
        """With the field `part`, its call has been admitted, and it is held to no other limit."""
        settings, text = self._client.settings, piece.model_dump_json().encode()
        short = ["request_bytes", len(text), *chain(*fields.items())]
        new = {"address": address, "fields": short, "texts": {"request": 0}}
        terms = {
            "digest": address,
            "group": False,
            "unwatched": "stop",
            "timeout": milliseconds(settings.timeout),
            "retention": _UNCOLLECTED_MS,
            "admitted": "part" in fields,
        }
        stored = Stored({"generations": [new]}, [text])
        return await self._accept(model, piece.job, stored, priority, account, terms, {})

    async def _accept(
        self,
        model: str,
        job: Job,
        stored: Stored,
        priority: Priority,
        account: Account,
        terms: dict[str, Any],
        images: dict[str, bytes | None],
        more_bytes: int = 0,
    ) -> list[Task] | None:
        """`terms` are further arguments of create.lua."""
        addresses = [new["address"] for new in stored.body["generations"]]
        settings, address, count = self._client.settings, addresses[0], len(addresses)
        rank, best = RANKS[priority], account.max_priority
        call = {"call": secrets.token_hex(8), "addresses": addresses, "group": terms["group"]}
        texts = [to_json(stored.body), *stored.texts]
        size = sum(map(len, texts)) + more_bytes
        arguments = {
            "address": address,
            "count": count,
            "bytes": size,
            "cuts": stored.cuts,
            "model": model,
            "job": job,
            "lane": lane_of(model, job),
            "images": [(digest, len(data or b"")) for digest, data in images.items()],
            "limits": limits.arguments(settings, account, address),
            "account": account.record_fields(),
            "rank": rank,
            "class": max(rank, RANKS[best]) if best else RANKS["normal"],
            "call": call["call"],
            **terms,
        }
        is_large = size + sum(len(data or b"") for data in images.values()) > LARGE_BYTES
        try:
            async with self._client.turn_of(address) if is_large else nullcontext():
                outcome, *details = await self._ask_and_run(arguments, texts, images)
        except RedisUnavailable:
            self.failed_calls.append(call)  # it may have been accepted, and only the answer lost
            raise
        if outcome == "conflict":
            message = f"id: {keys.id_of(address)} is in use by a different request"
            raise TokenwireError("conflict", message, param="id")
        if outcome not in ("created", "exists"):
            raise limits.refusal(settings, account, outcome, details[0], count, size)
        return Task.each(details[0]) if outcome == "created" else None

    def set_clock(self, redis_time: int, asked_at: float) -> None:
        """An answer that we were slow to read says little, and leaves a better guess alone."""
        least = redis_time - milliseconds(time.monotonic())
        if not least <= self._clock_offset <= redis_time - milliseconds(asked_at):
            self._clock_offset = least

    async def _ask_and_run(
        self, arguments: dict[str, Any], texts: list[bytes], images: dict[str, bytes | None]
    ) -> list[Any]:
        """Much is sent only once Redis has said that it would take it, and an image only once."""
        asks_first = arguments["bytes"] > _ASK_FIRST_BYTES
        reply = await self._run_in_time(arguments, [] if asks_first else texts)
        while reply[0] == "admitted":  # again if a delete has just taken one of the images
            await upload(
                self._client, arguments["address"], {name: images[name] for name in reply[1]}
            )
            reply = await self._run_in_time(arguments, texts)
        return reply

    async def _run_in_time(self, arguments: dict[str, Any], texts: list[bytes]) -> list[Any]:
        """Redis drops a call that it reads only when we may have stopped waiting for it."""

        def not_after() -> int:
            return milliseconds(time.monotonic() + TIMEOUT * 0.75) + self._clock_offset

        client, stalled = self._client, self._client.stalls.seconds()
        for _ in range(_TRIES):
            asked_at = time.monotonic()
            reply: list[Any] = await client.run("lifecycle/create", not_after, *texts, **arguments)
            if reply[0] != "late":
                return reply
            self.set_clock(reply[1], asked_at)
        is_ours = client.has_stalled(stalled)
        raise unavailable(SHORT_OF_CPU if is_ours else "Redis answers too slowly")


async def choose_cell(client: AsyncClient, job: str, cell: str, overrule: bool) -> str:
    """The cell that is to create a job: `cell`, unless another gateway has just chosen."""
    chosen = client.redis.set(keys.CHOSEN + job, cell, px=_CHOSEN_MS, nx=not overrule, get=True)
    return await answer(chosen) or cell


def milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))
