"""A reply as a Message and its events."""

from starlette.responses import Response

from tokenwire.errors import TokenwireError
from tokenwire.protocol import Event, Outcome, Usage
from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Json, Translator
from tokenwire_gateway.api.anthropic.content import signature_with
from tokenwire_gateway.api.anthropic.errors import error_body
from tokenwire_gateway.api.anthropic.request import FIELD_NAMES, MessageRequest
from tokenwire_gateway.api.anthropic.tool_input import ToolInput
from tokenwire_gateway.streams.reply import Block
from tokenwire_gateway.web.errors import error_response, status_of


class MessageEvents(Translator):
    """Translates one generation for the Messages API, and builds up its message."""

    field_names = FIELD_NAMES
    keep_alive = sse.json_frame({"type": "ping"}, name="ping")

    def __init__(self, id: str, call: MessageRequest) -> None:
        super().__init__(call.stream)
        self._call = call
        self._hides_thinking = call.thinking and call.thinking.display == "omitted"
        self._content: list[Json] = []
        self.body = {"id": id, "type": "message", "role": "assistant", "content": self._content}
        self.body |= {"stop_reason": None, "stop_sequence": None}

    def on_accepted(self, id: str, model: str) -> None:
        self.body["model"] = model

    def on_started(self, prompt_tokens: int) -> None:
        # What the cache held is known only later: `message_delta` corrects these.
        so_far = Usage(prompt_tokens=prompt_tokens, cached_tokens=0, completion_tokens=0)
        self.body["usage"] = _usage(so_far)
        self._emit("message_start", message=self.body)

    def read_deltas(self, event: Event) -> None:
        if self._call.max_tokens:
            super().read_deltas(event)

    def on_block_start(self, block: Block) -> None:
        content: Json = {"type": "text", "text": ""}
        if block.kind == "reasoning":
            content = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "tool_call":
            content = {"type": "tool_use", "id": block.call_id, "name": block.tool, "input": {}}
            self._input = ToolInput(block.tool)
        self._emit("content_block_start", index=len(self._content), content_block=content)
        self._content.append(content)

    def on_delta(self, block: Block, piece: str) -> None:
        if block.kind == "text":
            self._emit_delta("text_delta", "text", piece)
        elif block.kind == "tool_call":
            self._emit_delta("input_json_delta", "partial_json", self._input.add(piece))
        elif not self._hides_thinking:
            self._emit_delta("thinking_delta", "thinking", piece)

    def on_block_end(self, block: Block, cut_short: bool) -> None:
        content = self._content[-1]
        if block.kind == "text":
            content["text"] = "".join(block.pieces)
        elif block.kind == "tool_call":
            self._emit_delta("input_json_delta", "partial_json", self._input.take())
            content["input"] = self._input.value(cut_short)
        else:
            thinking, hidden = "".join(block.pieces), self._hides_thinking
            content["thinking"] = "" if hidden else thinking
            # Clients drop thinking that has no signature. Nothing checks it.
            content["signature"] = signature_with(thinking) if hidden else self.body["id"]
            self._emit_delta("signature_delta", "signature", content["signature"])
        self._emit("content_block_stop", index=len(self._content) - 1)

    def on_end(self, done: Event, outcome: Outcome) -> None:
        if "usage" not in self.body:  # it was stopped in the queue
            self.on_started(done["usage"]["prompt_tokens"])
        reason, usage = self._stop_reason(done, outcome), _usage(done["usage"])
        if not self._call.max_tokens:
            reason, usage["output_tokens"] = "max_tokens", 0
        matched = done["stop_sequence"] if reason == "stop_sequence" else None
        ending = {"stop_reason": reason, "stop_sequence": matched}
        self.body |= ending | {"usage": usage}
        self._emit("message_delta", delta=ending, usage=usage)
        self._emit("message_stop")

    def error_frame(self, error: TokenwireError) -> bytes:
        return sse.json_frame(error_body(error, status_of(error)), name="error")

    def error_response(self, error: TokenwireError) -> Response:
        return error_response(error, shape=error_body)

    def _emit(self, kind: str, **fields: object) -> None:
        if self.streamed:
            self.unsent.append(sse.json_frame({"type": kind, **fields}, name=kind))

    def _emit_delta(self, kind: str, field: str, piece: str) -> None:
        if piece:
            delta = {"type": kind, field: piece}
            self._emit("content_block_delta", index=len(self._content) - 1, delta=delta)

    def _stop_reason(self, done: Event, outcome: Outcome) -> str:
        reason = done["finish_reason"]
        if reason == "max_length" and done["usage"]["completion_tokens"] < self._call.max_tokens:
            return "model_context_window_exceeded"
        if outcome == "incomplete":
            return "max_tokens"
        # The API has no word for a stop. On its nearest, `pause_turn`, clients carry on unasked.
        if outcome == "cancelled":
            return reason
        if self.tool_calls:
            return "tool_use"
        asked = self._call.stop + self._call.stop_sequences
        return "stop_sequence" if done.get("stop_sequence") in asked else "end_turn"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"] - usage["cached_tokens"],
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage["cached_tokens"],
        "output_tokens": usage["completion_tokens"],
    }
