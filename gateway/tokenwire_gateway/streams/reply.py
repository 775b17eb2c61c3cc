"""Reads a generation's events as blocks of reasoning, text and tool calls, and then an end."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tokenwire.errors import TokenwireError
from tokenwire.protocol import Event, Outcome, outcome_of


@dataclass(slots=True)
class Block:
    """A run of one kind of content. A tool call's content is its arguments."""

    kind: Literal["reasoning", "text", "tool_call"]
    seq: int  # of the event that began it
    call_id: str = ""
    tool: str = ""
    pieces: list[str] = field(default_factory=list)


class ReplyReader:
    """`read` calls the `on_` methods, which a dialect overrides. One block is open at a time."""

    field_names: Mapping[str, str] = {}  # the route's own, where the protocol's differ

    def __init__(self) -> None:
        self.tool_calls: list[Block] = []
        self._open: Block | None = None

    def on_accepted(self, id: str, model: str) -> None: ...
    def on_queued(self, position: int) -> None: ...
    def on_started(self, prompt_tokens: int) -> None: ...
    def on_block_start(self, block: Block) -> None: ...
    def on_delta(self, block: Block, piece: str) -> None: ...
    def on_block_end(self, block: Block, cut_short: bool) -> None: ...
    def on_end(self, done: Event, outcome: Outcome) -> None: ...

    def on_failure(self, error: TokenwireError) -> None:
        """If this returns, the reply's last deltas and its end follow."""
        raise error

    def read(self, event: Event) -> None:
        match event["type"]:
            case "token":
                self.read_deltas(event)
            case "accepted":
                self.on_accepted(event["id"], event["model"])
            case "queued":
                self.on_queued(event["position"])
            case "started":
                self.on_started(event["prompt_tokens"])
            case "done":
                if "error" in event:
                    self.on_failure(failure_of(event, self.field_names))
                self.read_deltas(event)
                outcome = outcome_of(event["finish_reason"])
                if self._open:
                    self.on_block_end(self._open, cut_short=outcome != "completed")
                self.on_end(event, outcome)

    def read_deltas(self, event: Event) -> None:
        calls = event.get("tool_calls", ())
        # The rest of an open call comes before any text, and a new call after it.
        if calls and "id" not in calls[0]:
            self._write(self.tool_calls[-1], calls[0]["function"]["arguments"])
            calls = calls[1:]
        if reasoning := event.get("reasoning"):
            self._write(self._block_of("reasoning", event), reasoning)
        if text := event["text"]:
            self._write(self._block_of("text", event), text)
        for call in calls:
            block = Block("tool_call", event["seq"], call["id"], call["function"]["name"])
            self.tool_calls.append(self._start(block))
            self._write(block, call["function"]["arguments"])

    def _block_of(self, kind: Literal["reasoning", "text"], event: Event) -> Block:
        block = self._open
        return block if block and block.kind == kind else self._start(Block(kind, event["seq"]))

    def _start(self, block: Block) -> Block:
        if self._open:
            self.on_block_end(self._open, cut_short=False)
        self._open = block
        self.on_block_start(block)
        return block

    def _write(self, block: Block, piece: str) -> None:
        if piece:
            block.pieces.append(piece)
            self.on_delta(block, piece)


def failure_of(done: Event, field_names: Mapping[str, str]) -> TokenwireError:
    """The error in a `done` event, with the field at fault named as the route names it."""
    message, param = done["error"]["message"], done["error"].get("param")
    if param and param in field_names:
        message = field_names[param] + message.removeprefix(param)
        param = field_names[param]
    return TokenwireError(done["error"]["code"], message, param=param)
