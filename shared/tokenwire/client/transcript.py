"""What a client knows of one generation, and what it must send to get the rest. No sockets."""

import zlib
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from tokenwire.deltas import Parts
from tokenwire.errors import TokenwireError
from tokenwire.protocol import Score, Usage


@dataclass(frozen=True, slots=True)
class Token:
    """One sampled token. Text held back to the very end comes last, with no `token_id`."""

    token_id: int | None
    text: str
    logprob: float | None = None
    top_logprobs: list[Score] | None = None
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] | None = None


@dataclass(frozen=True, slots=True)
class Draft:
    """What a diffusion model has so far after the final tokens. The next update replaces it."""

    text: str
    token_ids: list[int]
    token_offset: int
    nfe: int


class Transcript:
    """Collects a generation's frames once each, and knows the commands that resume it."""

    def __init__(self, id: str, request: dict[str, Any] | None, subject: str | None = None) -> None:
        self.id = id
        self.request = request
        self.subject = subject
        # How every command names it, since an id is its owner's.
        self._name = {"id": id} | ({} if subject is None else {"subject": subject})
        self.unread: deque[Token] = deque()
        self.token_ids: list[int] = []
        self.parts = Parts()
        self.model: str | None = None
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.error: TokenwireError | None = None
        self.draft: Draft | None = None
        self._draft_is_read = False
        self.stopping = False
        self.seq = -1
        self._crc = 0

    def opening(self) -> list[dict[str, Any]]:
        """The commands that a new connection starts with."""
        if self.seq < 0 and self.request is not None:
            # Repeating a generate is safe: the same id with the same request attaches.
            first = {"type": "generate", **self._name, **self.request}
        else:
            first = {"type": "attach", **self._name, "after": self.seq, "crc": self._crc}
        return [first, self.stop_command()] if self.stopping else [first]

    def stop_command(self) -> dict[str, Any]:
        return {"type": "stop", **self._name}

    def continuation(self, after: int | None, options: dict[str, Any]) -> dict[str, Any]:
        """The request for a reply that goes on from this one."""
        if self.request is None and not options.keys() & {"prompt", "messages"}:
            raise ValueError("this stream was attached to: give its prompt or messages again")
        origin = {"id": self.id, "after": after}
        return {**(self.request or {}), "subject": self.subject, **options, "continue_from": origin}

    def receive(self, frame: dict[str, Any]) -> None:
        """Take in a frame from the server. A refusal is raised."""
        if frame["type"] == "error":
            error = TokenwireError.from_fields(frame)
            if error.code == "not_found" and self.seq >= 0:
                raise TokenwireError("stream_lost", f"the server no longer has {self.id}")
            raise error
        if frame["type"] == "draft":
            self.draft = Draft(**{name: frame[name] for name in Draft.__match_args__})
            self._draft_is_read = False
        if frame.get("seq", -1) <= self.seq:
            return
        self.seq, self.draft = frame["seq"], None
        if frame["type"] == "accepted":
            self.model = frame["model"]
        elif frame["type"] == "token":
            self.token_ids.append(frame["token_id"])
            self._add(frame)
        elif frame["type"] == "done":
            if frame["text"] or "reasoning" in frame or "tool_calls" in frame:
                self._add(frame)
            self.finish_reason, self.usage = frame["finish_reason"], frame["usage"]
            if "error" in frame:
                self.error = TokenwireError.from_fields(frame["error"])

    def has_update(self) -> bool:
        return bool(self.unread) or (self.draft is not None and not self._draft_is_read)

    def take_update(self) -> Token | Draft | None:
        """The next token, else a new draft, else None at the end. A failure is raised."""
        if self.unread:
            return self.unread.popleft()
        if self.error:
            raise self.error
        self._draft_is_read = True
        return self.draft

    def worth_retrying(self, error: TokenwireError) -> bool:
        """A generation that was accepted is waited for; a new one is refused at once."""
        return self.seq >= 0 and error.code in ("unavailable", "overloaded", "rate_limited")

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def _add(self, frame: dict[str, Any]) -> None:
        self.parts.add(frame)
        self._crc = zlib.crc32(frame["text"].encode(), self._crc)
        optional = ("logprob", "top_logprobs", "reasoning", "tool_calls")
        fields = {name: frame[name] for name in optional if name in frame}
        self.unread.append(Token(frame.get("token_id"), frame["text"], **fields))


def _received(name: str) -> Any:
    return property(attrgetter(f"_transcript.{name}"))


class Reply:
    """What both kinds of stream say about the reply received so far."""

    _transcript: Transcript

    id: str = _received("id")
    model: str | None = _received("model")
    text: str = _received("parts.text")
    draft: Draft | None = _received("draft")
    reasoning: str = _received("parts.reasoning")
    tool_calls: list[dict[str, Any]] = _received("parts.tool_calls")
    finish_reason: str | None = _received("finish_reason")
    usage: Usage | None = _received("usage")

    @property
    def token_ids(self) -> list[int]:
        return list(self._transcript.token_ids)
