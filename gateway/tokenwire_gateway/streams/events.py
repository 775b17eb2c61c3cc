"""Parses a generation's frames, and does other long work, without holding up other streams."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TypeVar, TypeVarTuple, cast

from pydantic_core import from_json

from tokenwire.protocol import SCORES_START, Event, Frame, scores_head
from tokenwire_gateway.streams.fairness import take_turn

_TURN_SECONDS = 0.002
_ROUNDS_PER_TOKEN = 6  # of the loop, which take a waiting token from Redis to its client
_SCORES_AT_ONCE = 64
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_decoder = json.JSONDecoder()


class Turns:
    """Cuts long work on the event loop into turns, between which other streams get theirs."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    async def yield_if_due(self) -> None:
        if taken := int((time.perf_counter() - self._began) / _TURN_SECONDS):
            for _ in range(min(taken, _ROUNDS_PER_TOKEN)):
                await asyncio.sleep(0)
            await take_turn()
            self._began = time.perf_counter()


async def in_a_turn(work: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Do what can't be cut up, and then let the streams catch up if it took long."""
    turns = Turns()
    result = work(*arguments)
    await turns.yield_if_due()
    return result


async def parsed(frames: Iterable[Frame]) -> AsyncIterator[Event]:
    """The events in `frames`. A long `prompt_scores` comes as several, each with some scores.

    What the caller does with an event counts towards the turn.
    """
    turns = Turns()
    for frame in frames:
        for event in _pieces(frame) if frame.type == "prompt_scores" else (from_json(frame),):
            yield event
            await turns.yield_if_due()


def _pieces(frame: str) -> Iterator[Event]:
    head, scores = scores_head(frame), []
    end = frame.index(SCORES_START) + len(SCORES_START) - 1
    while frame[end] != "]":
        score, end = _decoder.raw_decode(frame, end + 1)
        scores.append(score)
        if len(scores) == _SCORES_AT_ONCE or frame[end] == "]":
            yield cast(Event, head | {"scores": scores})
            scores = []
