"""A generation's events as a Message and its events."""

from starlette.responses import JSONResponse, Response

from tokenwire.errors import TokenwireError
from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Event, failure_of
from tokenwire_gateway.api.anthropic.errors import error_body
from tokenwire_gateway.api.anthropic.request import FIELD_NAMES, MessageRequest
from tokenwire_gateway.api.anthropic.tool_input import ToolInput
from tokenwire_gateway.streams.endings import CUT_SHORT, response_status
from tokenwire_gateway.web.errors import headers_of, status_of

PING = sse.json_frame({"type": "ping"}, name="ping")


class MessageEvents:
    """Translates one generation for the Messages API, and builds up its message."""

    field_names = FIELD_NAMES

    def __init__(self, id: str, call: MessageRequest) -> None:
        self.streamed = call.stream
        self._call = call
        self._message: Event = {"id": id, "type": "message", "role": "assistant", "content": []}
        self._message |= {"stop_reason": None, "stop_sequence": None}
        self._frames: list[bytes] = []
        self._block: Event = {}  # the open one
        self._pieces: list[str] = []  # of its text or thinking
        self._input: ToolInput | None = None  # if it is a call

    def add(self, index: int, event: Event) -> bytes:
        if event["type"] == "accepted":
            self._message["model"] = event["model"]
        elif event["type"] == "started":
            self._start(event["prompt_tokens"])
        elif event["type"] == "token":
            self._add_deltas(event)
        elif event["type"] == "done":
            self._finish(event)
        return self._take_frames()

    def body(self) -> Event:
        return self._message

    def error_frame(self, error: TokenwireError) -> bytes:
        body = error_body(error, status_of(error))
        return self._take_frames() + sse.json_frame(body, name="error")

    def error_response(self, error: TokenwireError) -> Response:
        status = status_of(error)
        return JSONResponse(error_body(error, status), status, headers_of(error))

    def _emit(self, kind: str, **fields: object) -> None:
        if self.streamed:
            self._frames.append(sse.json_frame({"type": kind, **fields}, name=kind))

    def _take_frames(self) -> bytes:
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames

    def _start(self, prompt_tokens: int) -> None:
        # What the cache held is known only later: `message_delta` corrects these.
        self._message["usage"] = _usage(prompt_tokens, 0, 0)
        self._emit("message_start", message=self._message)

    def _add_deltas(self, event: Event) -> None:
        if event.get("reasoning"):
            self._add_text("thinking", event["reasoning"])
        calls = event.get("tool_calls", [])
        # The rest of an open call comes before any text, and a new call after it.
        if calls and "id" not in calls[0]:
            self._add_input(calls[0]["function"]["arguments"])
            calls = calls[1:]
        if event["text"]:
            self._add_text("text", event["text"])
        for call in calls:
            name = call["function"]["name"]
            self._begin_block({"type": "tool_use", "id": call["id"], "name": name, "input": {}})
            self._input = ToolInput(name)
            self._add_input(call["function"]["arguments"])

    def _add_text(self, kind: str, text: str) -> None:
        if self._block.get("type") != kind:
            unsigned = {"signature": ""} if kind == "thinking" else {}
            self._begin_block({"type": kind, kind: "", **unsigned})
        thinking = self._call.thinking
        if kind == "text" or not thinking or thinking.display != "omitted":
            self._pieces.append(text)
            self._emit_delta(f"{kind}_delta", kind, text)

    def _add_input(self, arguments: str) -> None:
        if self._input:
            self._emit_delta("input_json_delta", "partial_json", self._input.add(arguments))

    def _emit_delta(self, kind: str, field: str, piece: str) -> None:
        if piece:
            index = len(self._message["content"]) - 1
            self._emit("content_block_delta", index=index, delta={"type": kind, field: piece})

    def _begin_block(self, block: Event) -> None:
        self._end_block()
        self._emit("content_block_start", index=len(self._message["content"]), content_block=block)
        self._message["content"].append(block)
        self._block = block

    def _end_block(self, cut_short: bool = False) -> None:
        if not (block := self._block):
            return
        if self._input:
            self._emit_delta("input_json_delta", "partial_json", self._input.take())
            block["input"] = self._input.value(cut_short)
        else:
            block[block["type"]] = "".join(self._pieces)
        if block["type"] == "thinking":  # clients drop thinking that has none; nothing checks it
            block["signature"] = self._message["id"]
            self._emit_delta("signature_delta", "signature", block["signature"])
        self._emit("content_block_stop", index=len(self._message["content"]) - 1)
        self._block, self._pieces, self._input = {}, [], None

    def _finish(self, done: Event) -> None:
        if "error" in done:
            raise failure_of(done, self.field_names)
        usage = done["usage"]
        if "usage" not in self._message:  # it was stopped in the queue
            self._start(usage["prompt_tokens"])
        self._add_deltas(done)
        self._end_block(cut_short=response_status(done["finish_reason"]) != "completed")
        reason = self._stop_reason(done)
        matched = done["stop_sequence"] if reason == "stop_sequence" else None
        ending = {"stop_reason": reason, "stop_sequence": matched}
        counts = _usage(usage["prompt_tokens"], usage["cached_tokens"], usage["completion_tokens"])
        self._message |= ending | {"usage": counts}
        self._emit("message_delta", delta=ending, usage=counts)
        self._emit("message_stop")

    def _stop_reason(self, done: Event) -> str:
        reason: str = done["finish_reason"]
        if reason == "max_length" and done["usage"]["completion_tokens"] < self._call.max_tokens:
            return "model_context_window_exceeded"
        if reason in CUT_SHORT:
            return "max_tokens"
        # The API has no word for a stop. On its nearest, `pause_turn`, clients carry on unasked.
        if reason == "user_stopped":
            return reason
        if any(block["type"] == "tool_use" for block in self._message["content"]):
            return "tool_use"
        asked = self._call.stop + self._call.stop_sequences
        return "stop_sequence" if done.get("stop_sequence") in asked else "end_turn"


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> Event:
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": output_tokens,
    }
