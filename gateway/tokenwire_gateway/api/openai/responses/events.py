"""A reply as a Response and its events.

The translation depends on the log alone, so every gateway gives an event the same number.
"""

from tokenwire.errors import TokenwireError
from tokenwire.protocol import Event, Outcome, Usage
from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Json, Translator
from tokenwire_gateway.api.openai.chat import chat_scores
from tokenwire_gateway.api.openai.choices import native_reason
from tokenwire_gateway.api.openai.responses import output
from tokenwire_gateway.api.openai.responses.custom_input import CustomInput
from tokenwire_gateway.api.openai.responses.route_data import ResponseData
from tokenwire_gateway.api.openai.responses.tools import by_function_name
from tokenwire_gateway.streams.reply import Block
from tokenwire_gateway.web.errors import error_body


def error_event(error: TokenwireError) -> Json:
    """Open Responses nests the error, and the types of OpenAI's SDK have it flat."""
    flat = {"code": error.code, "message": error.message, "param": error.param}
    return {"type": "error", **flat, **error_body(error)}


class ResponseEvents(Translator):
    """Builds up the response object of one generation, and streams its events after `after`."""

    def __init__(
        self, id: str, data: ResponseData, streamed: bool = False, after: int = -1
    ) -> None:
        super().__init__(streamed)
        self.field_names = data.field_names
        self.failure: TokenwireError | None = None
        self.body = {"id": id, "object": "response", **data.description, "output": []}
        self.body |= dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        self._data, self._after = data, after
        self._number = -1
        self._tools = by_function_name(data.description["tools"])
        summarised = data.description.get("reasoning", {}).get("summary")
        whole = output.OPEN_REASONING if data.open_responses else output.REASONING
        self._thinking = output.SUMMARY if summarised else whole
        self._unsent_scores: list[Json] = []
        self._is_reasoning: list[bool] = []  # of each token

    def as_it_stands(self) -> Json:
        if self.body["output"]:
            self._item.fill()
        return self.body

    def on_accepted(self, id: str, model: str) -> None:
        self.body["model"] = model
        self._emit_status("created", "queued" if self.body["background"] else "in_progress")
        if self.body["background"]:
            self._emit_status("queued", "queued")

    def on_started(self, prompt_tokens: int) -> None:
        self._emit_status("in_progress", "in_progress")

    def read_deltas(self, event: Event) -> None:
        if not self._data.generates:
            return
        if event["type"] == "token":
            self._is_reasoning.append(bool(event.get("reasoning")))
        if "logprob" in event and "tool_calls" not in event and not event.get("reasoning"):
            self._unsent_scores += chat_scores(event)
        super().read_deltas(event)

    def on_block_start(self, block: Block) -> None:
        fields: Json
        if block.kind == "text":
            kind, fields = output.MESSAGE, {"role": "assistant", "content": []}
        elif block.kind == "reasoning":
            kind, fields = self._thinking, {"content": [], "summary": []}
        else:
            tool, self._custom_input = self._tools[block.tool], CustomInput()
            kind = output.CUSTOM_CALL if tool["type"] == "custom" else output.FUNCTION_CALL
            fields = {name: tool[name] for name in ("name", "namespace") if name in tool}
            fields |= {"call_id": block.call_id, kind.whole[0]: ""}
        self._item: output.Item = output.Item(kind, fields, self.body, self._emit)

    def on_delta(self, block: Block, piece: str) -> None:
        if self._item.kind is output.MESSAGE:
            self._item.add(piece, logprobs=self._unsent_scores)
            self._unsent_scores = []
        elif self._item.kind is output.CUSTOM_CALL:
            self._item.add(self._custom_input.add(piece))
        else:
            self._item.add(piece)

    def on_block_end(self, block: Block, cut_short: bool) -> None:
        if self._item.kind is output.CUSTOM_CALL:
            self._item.add(self._custom_input.rest())
        self._item.end("incomplete" if cut_short else "completed")

    def on_failure(self, error: TokenwireError) -> None:
        # A stream ends with a failed response, unless nothing is known of the end.
        if error.code == "stream_lost":
            raise error
        self.failure = error

    def on_end(self, done: Event, outcome: Outcome) -> None:
        response, generates = self.body, self._data.generates
        response["usage"] = self._usage(done["usage"])
        if outcome == "incomplete" and not generates:
            outcome = "completed"
        if outcome == "completed":
            if generates and not response["output"]:
                self.on_block_start(Block("text", done["seq"]))
                self._item.end("completed")
            response["completed_at"] = response["created_at"] + done["timings"]["total_ms"] // 1000
        elif outcome == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"} | native_reason(done)
        elif self.failure:
            # The API's codes are fixed, so ours goes in the message.
            code = "invalid_prompt" if done["seq"] == 1 and self.failure.param else "server_error"
            response["error"] = {"code": code, "message": str(self.failure)}
            self._number += 1
            self.send(error_event(self.failure) | {"sequence_number": self._number})
        # The API has no event for a cancelled response.
        self._emit_status("incomplete" if outcome == "cancelled" else outcome, outcome)
        if self.streamed and self._data.open_responses:
            self.unsent.append(sse.DONE)

    def whole(self) -> Json:
        if self.failure:
            raise self.failure
        return self.body

    def error_frame(self, error: TokenwireError) -> bytes:
        # This error is the gateway's, and in no log. A background response goes on, and a resume
        # after the next number would skip an event.
        number = max(self._number, 0) if self.body["background"] else self._number + 1
        event = error_event(error) | {"sequence_number": max(number, self._after)}
        return sse.json_frame(event, name="error")

    def send(self, event: Json) -> None:
        """The event changes afterwards, so it must be encoded at once."""
        # The SDK raises on an error and hides its number, so a client that then resumes would meet
        # the same error for ever. It gets the `response.failed` behind it.
        after = self._after + 1 if event["type"] == "error" else self._after
        if self.streamed and self._number > after:
            self.unsent.append(sse.json_frame(event, name=event["type"]))

    def _emit(self, kind: str, /, **fields: object) -> None:
        self._number += 1
        self.send({"type": f"response.{kind}", "sequence_number": self._number, **fields})

    def _emit_status(self, kind: str, status: str) -> None:
        self.body["status"] = status
        self._emit(kind, response=self.body)

    def _usage(self, usage: Usage) -> Json:
        written = usage["completion_tokens"] if self._data.generates else 0
        own = self._is_reasoning[max(0, len(self._is_reasoning) - written) :]  # not the inherited
        cache = {"cached_tokens": usage["cached_tokens"], "cache_write_tokens": 0}
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": cache,
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": sum(own)},
            "total_tokens": usage["prompt_tokens"] + written,
        }
