"""Runs a call to embed or rerank as pieces, across the workers."""

import asyncio
import json
import secrets
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from tokenwire.bus import keys
from tokenwire.errors import unavailable
from tokenwire.pieces import Piece, Plan
from tokenwire.protocol import Event
from tokenwire.request import Priority
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.streams.cells.admission import Work
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.streams.reply import failure_of

_WHOLE_CHARACTERS = 4096  # a call with no more is one piece, and needs no plan
_INPUT_CHARACTERS = 16  # what an input's special tokens count for
_PIECES_PER_WORKER = 2  # one that runs, and one that is ready to follow it
_PIECES_AT_ONCE = 64


class PiecewiseCall:
    """One request, as limits and usage count, however many pieces it takes."""

    def __init__(self, generations: Generations, caller: Caller, model: str, whole: Piece) -> None:
        self.values = [""] * len(whole.inputs)  # each input's, as float32 in base64
        self.tokens = 0
        self._generations = generations
        self._caller = caller
        self._model = model
        self._whole = whole
        name = f"{whole.job}_{secrets.token_hex(12)}"
        self._ids = (f"{name}-{number}" for number in count())
        ceilings = (caller.api_key.policy.max_priority, caller.claims.max_priority)
        self._priority: Priority = "low" if "low" in ceilings else "normal"
        traced = json.dumps(whole.attributes) if caller.account.traceparent else None
        days = generations.settings.usage_days
        self._account = replace(caller.account, usage_days=days, traced=traced)

    async def run(self) -> None:
        whole = self._whole
        size = sum(len(text) + len(whole.query or "") + _INPUT_CHARACTERS for text in whole.inputs)
        if size <= _WHOLE_CHARACTERS or len(whole.inputs) == 1:
            self.values = (await self._result_of(whole)).split()
            return
        # A worker reads it all first, so that a call which is to be refused computes nothing.
        planning = whole.model_copy(update={"plan": True})
        plan = Plan.model_validate_json(await self._result_of(planning))
        workers = max(1, self._generations.pool.count_serving(self._model))
        left = iter(plan.pieces)
        async with asyncio.TaskGroup() as group:
            for runner in range(min(_PIECES_PER_WORKER * workers, _PIECES_AT_ONCE)):
                part = "beside" if runner else "next"
                group.create_task(self._work_through(left, part=part, weights=plan.weights))

    async def _work_through(self, left: Iterator[list[int]], **fields: str) -> None:
        for indices in left:
            inputs = [self._whole.inputs[index] for index in indices]
            piece = self._whole.model_copy(update={"inputs": inputs})
            result = await self._result_of(piece, **fields)
            for index, values in zip(indices, result.split(), strict=True):
                self.values[index] = values

    async def _result_of(self, piece: Piece, **fields: str) -> str:
        generations, id = self._generations, next(self._ids)
        address, result = keys.address(self._caller.owner, id), None
        self._caller.check_generation(None)  # its key may have been removed meanwhile
        terms = (self._model, address, piece, self._priority)
        work = Work(self._model, piece.job, [address], self._account)
        work = work._replace(is_admitted="part" in fields, weights=fields.get("weights"))
        try:
            await generations.admission.accept(
                work, lambda bus, account: bus.create_piece(*terms, account, fields)
            )
            cell = generations.cells.place_of(address)
            with generations.view(self._caller, id) as viewer:
                frames = [frame async for ready in viewer for frame in ready]
            done: Event = json.loads(frames[-1])
            if "error" in done:
                raise failure_of(done, {})
            if (result := await cell.bus.collect(address)) is None:
                raise unavailable("a piece of this call was stopped, or Redis has lost it")
        finally:
            if result is None:
                await generations.discard(self._caller, id)
        self.tokens += done["usage"]["prompt_tokens"]
        return result
