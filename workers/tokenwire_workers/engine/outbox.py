"""What a generation has yet to publish, in the form that the bus appends."""

from typing import Any

from pydantic_core import to_json

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim, Update
from tokenwire.errors import TokenwireError
from tokenwire.protocol import FinishReason, Frame, encode


def reason_for(error: TokenwireError) -> FinishReason:
    return "constraint_violation" if error.code == "constraint_violation" else "error"


class Outbox:
    """Numbers a generation's events, and gathers them and its record's changes into updates."""

    def __init__(self, claim: Claim) -> None:
        self.seq = claim.seq
        self._claim = claim
        self._id = keys.id_of(claim.address)
        self._tail: dict[str, Any] | None = None
        self._update = self._empty_update()

    @property
    def has_news(self) -> bool:
        return bool(self._update["events"] or self._update["record"]) or "draft" in self._update

    def emit(self, kind: str, **fields: Any) -> None:
        self.seq += 1
        self._update["events"].append(encode(kind, id=self._id, seq=self.seq, **fields))

    def emit_encoded(self, kind: str, fields: str) -> None:
        """An event whose own fields are JSON already, without the braces."""
        self.seq += 1
        head = encode(kind, id=self._id, seq=self.seq)
        self._update["events"].append(Frame.of(kind, f"{head[:-1]},{fields}}}"))

    def emit_token(self, fields: dict[str, Any]) -> None:
        self.emit("token", **fields)
        if self._claim.strikes and not self._update["tokens"]:
            self.record(strikes=0, on_trial=0)  # it has made a token without killing its worker
        self._update["tokens"] += 1

    def emit_unlogged(self, kind: str, **fields: Any) -> None:
        """An event with no `seq`, for those who watch now. An update carries the latest one."""
        self._update["draft"] = encode(kind, id=self._id, **fields)

    def record(self, **fields: str | int) -> None:
        for name, value in fields.items():
            self._update["record"] += (name, value)

    def record_tail(self, tail: dict[str, Any]) -> None:
        """The record keeps the last fields of `done`, so that it can be written without us."""
        if tail != self._tail:
            self._tail = tail
            self.record(tail=to_json(tail).decode()[1:-1])  # it is stored without its braces

    def finish(self, reason: FinishReason) -> None:
        self._update["finish"] = reason

    def fail(self, error: TokenwireError) -> None:
        self.finish(reason_for(error))
        self._update["error"] = to_json(error.fields()).decode()

    def take(self) -> Update:
        """All that is new since the last call."""
        update = self._update
        self._update = self._empty_update()
        return update

    def poll(self) -> Update:
        """An update that keeps back all that is new, and only reads the stop key."""
        return self._empty_update() | {"after": self._update["after"]}

    def rewind(self, seq: int) -> None:
        """Drop the tokens after `seq`, none of which has been taken."""
        del self._update["events"][seq - self._update["after"] :]
        self._update["tokens"] -= self.seq - seq
        self.seq = seq

    def _empty_update(self) -> Update:
        address, fence = self._claim.address, self._claim.fence
        return Update(address=address, fence=fence, after=self.seq, events=[], tokens=0, record=[])
