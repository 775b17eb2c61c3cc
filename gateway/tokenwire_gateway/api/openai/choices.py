"""What completions and chat share: several choices, their usage, and the chunks around them."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from tokenwire.protocol import Score
from tokenwire.request import Request
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Answer, Event, failure_of
from tokenwire_gateway.api.openai.errors import OpenAIErrors
from tokenwire_gateway.api.openai.requests import ChoicesCall
from tokenwire_gateway.api.openai.snapshots import Snapshots
from tokenwire_gateway.streams.generations import Generations

_LENGTH = {"max_length", "max_nfe", "repetition"}


def token_name(score: Score) -> str:
    raw = bytes(score["bytes"])
    try:
        return raw.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def finish_reason(done: Event) -> str:
    return "length" if done["finish_reason"] in _LENGTH else "stop"


class Choices(OpenAIErrors, ABC):
    """Translates a call with several choices. A subclass says what one choice looks like."""

    field_names: ClassVar = {"json_schema": "response_format"}
    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: ChoicesCall, requests: Sequence[Request]) -> None:
        """`requests` has one for each prompt."""
        self.streamed = call.stream
        self.requests = [request for request in requests for _ in range(call.n)]
        self._call = call
        self._head: Event = {
            "id": self.prefix + secrets.token_hex(16),
            "object": self.chunk_object if call.stream else self.whole_object,
            "created": int(time.time()),
        }
        self._ends: dict[int, Event] = {}
        self._snapshots = [Snapshots() for _ in self.requests if call.denoises]

    async def answer(self, generations: Generations, caller: Caller) -> Answer:
        id, count = self._head["id"], len(self.requests)
        await generations.start(caller, id, self.requests, "stop")
        first_of_each_prompt = range(0, count, self._call.n)
        return Answer(generations, caller, id, self, count, await_start=first_of_each_prompt)

    @abstractmethod
    def deltas(self, index: int, event: Event) -> list[Event]:
        """Take an event. Returns the choice objects to stream for it; `index` is implied."""

    @abstractmethod
    def whole(self, index: int, done: Event) -> Event:
        """A finished choice, without its index."""

    def add(self, index: int, event: Event) -> bytes:
        if event["type"] == "accepted":
            self._head["model"] = event["model"]
        elif event["type"] == "done":
            if "error" in event:
                raise failure_of(event, self.field_names)
            self._ends[index] = event
        payloads = self._denoised(index, event) if self._snapshots else self._chunked(index, event)
        if not self.streamed:
            return b""
        with_usage = self._call.stream_options.include_usage
        head = self._head | {"usage": None} if with_usage else self._head
        chunks = [sse.json_frame(head | payload) for payload in payloads]
        if event["type"] == "done" and len(self._ends) == len(self.requests):
            if with_usage:
                chunks.append(sse.json_frame(head | {"choices": [], "usage": self._usage()}))
            chunks.append(sse.frame(b"[DONE]"))
        return b"".join(chunks)

    def _chunked(self, index: int, event: Event) -> list[Event]:
        blank = {"index": index, "logprobs": None, "finish_reason": None}
        return [{"choices": [blank | delta]} for delta in self.deltas(index, event)]

    def _denoised(self, index: int, event: Event) -> list[Event]:
        payloads = self._snapshots[index].add(event)
        if event["type"] == "done":
            payloads.append(self._snapshots[index].final(finish_reason(event)))
        return [payload | {"index": index} for payload in payloads]

    def body(self) -> Event:
        ends = sorted(self._ends.items())
        choices = [{"index": index} | self.whole(index, done) for index, done in ends]
        return self._head | {"choices": choices, "usage": self._usage()}

    def _usage(self) -> Event:
        usages = [done["usage"] for _, done in sorted(self._ends.items())]
        prompts = usages[:: self._call.n]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(usage["prompt_tokens"] for usage in prompts)
        completion_tokens = sum(usage["completion_tokens"] for usage in usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u["cached_tokens"] for u in prompts)},
        }
