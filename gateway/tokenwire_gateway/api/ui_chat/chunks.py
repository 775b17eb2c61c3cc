"""A reply as the chunks of the AI SDK's UI message stream."""

from collections.abc import Sequence

from pydantic_core import from_json, to_json

from tokenwire.errors import TokenwireError
from tokenwire.protocol import Event, Outcome
from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Translator
from tokenwire_gateway.api.ui_chat.messages import Part
from tokenwire_gateway.streams.reply import Block


class UiMessageStream(Translator):
    """Streams one step of an assistant's message, after a replay of its `earlier` parts."""

    headers = (*sse.HEADERS, (b"x-vercel-ai-ui-message-stream", b"v1"))
    resumable = True

    def __init__(self, message_id: str, earlier: Sequence[Part] = ()) -> None:
        super().__init__()
        self._message_id, self._earlier = message_id, earlier

    def on_accepted(self, id: str, model: str) -> None:
        # The null clears what an earlier step of the message has set.
        metadata = {"generation": id, "model": model, "finish_reason": None}
        self._emit("start", messageId=self._message_id, messageMetadata=metadata)
        for number, part in enumerate(self._earlier):
            self._replay(part, f"earlier-{number}")
        self._emit("start-step")

    def on_queued(self, position: int) -> None:
        self._emit("data-queue", data={"position": position}, transient=True)

    def on_block_start(self, block: Block) -> None:
        if block.kind == "tool_call":
            self._emit("tool-input-start", toolCallId=block.call_id, toolName=block.tool)
        else:
            self._emit(f"{block.kind}-start", id=f"{block.kind}-{block.seq}")

    def on_delta(self, block: Block, piece: str) -> None:
        if block.kind == "tool_call":
            self._emit("tool-input-delta", toolCallId=block.call_id, inputTextDelta=piece)
        else:
            self._emit(f"{block.kind}-delta", id=f"{block.kind}-{block.seq}", delta=piece)

    def on_block_end(self, block: Block, cut_short: bool) -> None:
        if block.kind != "tool_call":
            self._emit(f"{block.kind}-end", id=f"{block.kind}-{block.seq}")

    def on_end(self, done: Event, outcome: Outcome) -> None:
        reason = "length" if outcome == "incomplete" else "other"
        if outcome == "completed":
            reason = "tool-calls" if self.tool_calls else "stop"
            # Only now: a page runs these and sends its next request, which a stop must not cause.
            for call in self.tool_calls:
                self._emit_whole(call)
        metadata = {name: done.get(name) for name in ("finish_reason", "usage", "timings")}
        self._emit("finish-step")
        self._emit("finish", finishReason=reason, messageMetadata=metadata)
        self.unsent.append(sse.DONE)

    def error_frame(self, error: TokenwireError) -> bytes:
        return sse.json_frame({"type": "error", "errorText": str(error)}) + sse.DONE

    def _emit(self, kind: str, **fields: object) -> None:
        self.unsent.append(sse.json_frame({"type": kind, **fields}))

    def _emit_whole(self, call: Block) -> None:
        head = {"toolCallId": call.call_id, "toolName": call.tool}
        arguments = "".join(call.pieces) or "{}"
        try:
            parsed = from_json(arguments, allow_inf_nan=False)
        except ValueError as error:
            problem = f"the arguments are not valid JSON: {error}"
            self._emit("tool-input-error", **head, input=arguments, errorText=problem)
        else:
            self._emit("tool-input-available", **head, input=parsed)

    def _replay(self, part: Part, id: str) -> None:
        """The chunks that make a part again. On a resume, useChat empties the message first."""
        if part.type == "step-start":
            self._emit("start-step")
        elif part.type in ("text", "reasoning"):
            self._emit(f"{part.type}-start", id=id)
            self._emit(f"{part.type}-delta", id=id, delta=part.text)
            self._emit(f"{part.type}-end", id=id)
        elif part.type.startswith("data-"):
            named = part.model_dump(include={"type", "id"}, exclude_none=True)
            self.unsent.append(sse.json_frame({"data": part.data} | named))
        elif part.type in ("file", "reasoning-file", "steering-message"):
            self.unsent.append(sse.json_frame(part.model_dump(exclude_defaults=True)))
        elif part.is_tool:
            call, dynamic = {"toolCallId": part.toolCallId}, part.type == "dynamic-tool"
            self._emit("tool-input-start", **call, toolName=part.tool_name, dynamic=dynamic)
            # As a delta, since `tool-input-available` would have the page run the tool again.
            self._emit("tool-input-delta", **call, inputTextDelta=to_json(part.input).decode())
            if part.state == "output-available":
                self._emit("tool-output-available", **call, output=part.output)
            elif part.result is not None:
                self._emit("tool-output-error", **call, errorText=part.result)
