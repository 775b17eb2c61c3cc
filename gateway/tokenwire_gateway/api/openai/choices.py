"""What completions and chat share: several choices, their usage, and the chunks around them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from tokenwire.protocol import Event, Score, outcome_of
from tokenwire.request import Request
from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Answer, Json, Translator
from tokenwire_gateway.api.call import HttpCall
from tokenwire_gateway.api.openai.requests import ChoicesCall
from tokenwire_gateway.api.openai.snapshots import Snapshots
from tokenwire_gateway.streams.reply import failure_of


def token_name(score: Score) -> str:
    raw = bytes(score["bytes"])
    try:
        return raw.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def native_reason(done: Event) -> Json:
    """An end that the API has no word for goes under its own name too."""
    reason = done["finish_reason"]
    has_word = reason == "max_length" or outcome_of(reason) == "completed"
    return {} if has_word else {"native_finish_reason": reason}


class Choices(Translator, ABC):
    """Translates a call with several choices. A subclass says what one choice looks like."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: ChoicesCall, requests: Sequence[Request]) -> None:
        """`requests` has one for each prompt."""
        super().__init__(call.stream)
        self.requests = [request for request in requests for _ in range(call.n)]
        self.field_names = call.field_names()
        self._call = call
        self._head: Json = {
            "id": None,
            "object": self.chunk_object if call.stream else self.whole_object,
            "created": int(time.time()),
        }
        self._ends: dict[int, Event] = {}
        self._with_calls: set[int] = set()
        self._snapshots = [Snapshots() for _ in self.requests if call.denoises]

    async def answer(self, http: HttpCall) -> Answer:
        id = self._head["id"] = http.name(self.prefix)
        await http.start(id, self.requests)
        first_of_each_prompt = range(0, len(self.requests), self._call.n)
        return http.answer(id, self, await_start=first_of_each_prompt)

    @abstractmethod
    def deltas(self, index: int, event: Event) -> list[Json]:
        """Take an event. Returns the choice objects to stream for it; `index` is implied."""

    @abstractmethod
    def choice(self, index: int, done: Event) -> Json:
        """A finished choice, without its index."""

    def ending(self, index: int, done: Event) -> Json:
        """The fields that say why a choice ended."""
        outcome = outcome_of(done["finish_reason"])
        reason = "length" if outcome == "incomplete" else "stop"
        if index in self._with_calls and outcome == "completed":
            reason = "tool_calls"
        return {"finish_reason": reason} | native_reason(done)

    def take_event(self, index: int, event: Event) -> None:
        # A chunk is one token with its scores, whatever it holds, so there are no blocks to read.
        if "tool_calls" in event:
            self._with_calls.add(index)
        if event["type"] == "accepted":
            self._head["model"] = event["model"]
        elif "system_fingerprint" in event:
            self._head["system_fingerprint"] = event["system_fingerprint"]
        if event["type"] == "done":
            if "error" in event:
                raise failure_of(event, self.field_names)
            self._ends[index] = event
        payloads = self._denoised(index, event) if self._snapshots else self._chunked(index, event)
        if not self.streamed:
            return
        with_usage = self._call.stream_options.include_usage
        head = self._head | {"usage": None} if with_usage else self._head
        self.unsent += [sse.json_frame(head | payload) for payload in payloads]
        if event["type"] == "done" and len(self._ends) == len(self.requests):
            if with_usage:
                self.unsent.append(sse.json_frame(head | {"choices": [], "usage": self._usage()}))
            self.unsent.append(sse.DONE)

    def _chunked(self, index: int, event: Event) -> list[Json]:
        blank = {"index": index, "logprobs": None, "finish_reason": None}
        return [{"choices": [blank | delta]} for delta in self.deltas(index, event)]

    def _denoised(self, index: int, event: Event) -> list[Json]:
        payloads = self._snapshots[index].add(event)
        if event["type"] == "done":
            payloads.append(self._snapshots[index].final() | self.ending(index, event))
        return [payload | {"index": index} for payload in payloads]

    def whole(self) -> Json:
        ends = sorted(self._ends.items())
        choices = [{"index": index} | self.choice(index, done) for index, done in ends]
        return self._head | {"choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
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
