"""A generation's log as a Response and its events.

The translation depends on the log alone, so every gateway gives an event the same number.
"""

from collections.abc import Callable

from tokenwire.errors import TokenwireError
from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Event, failure_of
from tokenwire_gateway.api.openai.chat import chat_scores
from tokenwire_gateway.api.openai.choices import native_reason
from tokenwire_gateway.api.openai.errors import OpenAIErrors
from tokenwire_gateway.api.openai.responses import output
from tokenwire_gateway.api.openai.responses.note import Note
from tokenwire_gateway.api.openai.responses.tools import by_function_name
from tokenwire_gateway.streams.endings import response_status
from tokenwire_gateway.web.errors import error_body


def error_event(error: TokenwireError) -> Event:
    """Open Responses nests the error, and the types of OpenAI's SDK have it flat."""
    flat = {"code": error.code, "message": error.message, "param": error.param}
    return {"type": "error", **flat, **error_body(error)}


class ResponseEvents:
    """Builds up the response object of one generation, and tells `listener` each of its events.

    An event changes afterwards, so the listener must encode it at once.
    """

    def __init__(
        self, id: str, note: Note, listener: Callable[[Event], None] = lambda event: None
    ) -> None:
        self._number = -1
        self.failure: TokenwireError | None = None
        self._note, self._listener = note, listener
        self._response: Event = {"id": id, "object": "response", **note.description, "output": []}
        self._response |= dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        self._tools = by_function_name(note.description["tools"])
        summarised = note.description.get("reasoning", {}).get("summary")
        whole = output.OpenReasoning if note.open_responses else output.Reasoning
        self._thinking = output.Summary if summarised else whole
        self._item: output.Item | None = None
        self._unsent_scores: list[Event] = []
        self._reasoning_tokens = 0

    @property
    def response(self) -> Event:
        if self._item:
            self._item.fill()
        return self._response

    def number_of_interruption(self) -> int:
        """The `sequence_number` of an error that is the gateway's, and so is in no log."""
        # A background response goes on, and a resume after the next number would skip an event.
        return max(self._number, 0) if self._response["background"] else self._number + 1

    def add(self, event: Event) -> None:
        if event.get("error", {}).get("code") == "stream_lost":  # nothing is known of the end
            raise failure_of(event, self._note.field_names)
        if event["type"] == "accepted":
            self._response["model"] = event["model"]
            background = self._response["background"]
            self._emit_status("created", "queued" if background else "in_progress")
            if background:
                self._emit_status("queued", "queued")
        elif event["type"] == "started":
            self._emit_status("in_progress", "in_progress")
        elif event["type"] in ("token", "done") and self._note.generates:
            self._add_deltas(event)
        if event["type"] == "done":
            self._finish(event)

    def _publish(self, event: Event) -> None:
        self._number += 1
        self._listener({"type": event["type"], "sequence_number": self._number} | event)

    def _emit(self, kind: str, /, **fields: object) -> None:
        self._publish({"type": f"response.{kind}", **fields})

    def _emit_status(self, kind: str, status: str) -> None:
        self._response["status"] = status
        self._emit(kind, response=self._response)

    def _add_deltas(self, event: Event) -> None:
        if event.get("reasoning"):
            if not isinstance(self._item, output.Reasoning):
                self._end_item()
                self._item = self._thinking(self._response, self._emit)
            self._item.add(event["reasoning"])
            self._reasoning_tokens += event["type"] == "token"
        elif "tool_calls" not in event:
            self._unsent_scores += chat_scores(event)
        calls = event.get("tool_calls", [])
        # The rest of an open call comes before any text, and a new call after it.
        if calls and "id" not in calls[0] and self._item:
            self._item.add(calls[0]["function"]["arguments"])
            calls = calls[1:]
        if event["text"]:
            scores, self._unsent_scores = self._unsent_scores, []
            self._message().add_scored(event["text"], scores)
        for call in calls:
            self._begin_call(call).add(call["function"]["arguments"])

    def _message(self) -> output.Message:
        if not isinstance(self._item, output.Message):
            self._end_item()
            self._item = output.Message(self._response, self._emit)
        return self._item

    def _begin_call(self, call: Event) -> output.Item:
        self._end_item()
        tool = self._tools[call["function"]["name"]]
        kind = output.CustomCall if tool["type"] == "custom" else output.FunctionCall
        fields: Event = {name: tool[name] for name in ("name", "namespace") if name in tool}
        fields |= {"call_id": call["id"], kind.text_field: ""}
        self._item = kind(self._response, self._emit, **fields)
        return self._item

    def _end_item(self, status: str = "completed") -> None:
        if self._item:
            self._item.end(status)
            self._item = None

    def _finish(self, done: Event) -> None:
        response, generates = self._response, self._note.generates
        response["usage"] = self._usage(done["usage"])
        status = response_status(done["finish_reason"])
        if status == "incomplete" and not generates:
            status = "completed"
        if status == "completed" and generates and not response["output"]:
            self._message()
        self._end_item("completed" if status == "completed" else "incomplete")
        if status == "completed":
            response["completed_at"] = response["created_at"] + done["timings"]["total_ms"] // 1000
        elif status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"} | native_reason(done)
        elif status == "failed":
            self.failure = failure_of(done, self._note.field_names)
            refused = done["seq"] == 1 and self.failure.param
            # The API's codes are fixed, so ours goes in the message.
            code = "invalid_prompt" if refused else "server_error"
            response["error"] = {"code": code, "message": str(self.failure)}
            self._publish(error_event(self.failure))
        # The API has no event for a cancelled response.
        self._emit_status("incomplete" if status == "cancelled" else status, status)

    def _usage(self, usage: Event) -> Event:
        written = usage["completion_tokens"] if self._note.generates else 0
        cache = {"cached_tokens": usage["cached_tokens"], "cache_write_tokens": 0}
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": cache,
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage["prompt_tokens"] + written,
        }


class ResponseTranslator(OpenAIErrors):
    """A Response as the answer to an HTTP call: its events after `after`, or the whole object."""

    def __init__(self, id: str, note: Note, streamed: bool, after: int = -1) -> None:
        self.streamed = streamed
        self.field_names = note.field_names
        self._events = ResponseEvents(id, note, self._keep)
        self._after = after
        self._ends_with_done = streamed and note.open_responses
        self._frames: list[bytes] = []

    def add(self, index: int, event: Event) -> bytes:
        self._events.add(event)
        if event["type"] == "done" and self._ends_with_done:
            self._frames.append(sse.frame(b"[DONE]"))
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames

    def body(self) -> Event:
        if self._events.failure:
            raise self._events.failure
        return self._events.response

    def error_frame(self, error: TokenwireError) -> bytes:
        number = max(self._events.number_of_interruption(), self._after)
        return sse.json_frame(error_event(error) | {"sequence_number": number}, name="error")

    def _keep(self, event: Event) -> None:
        # The SDK raises on an error and hides its number, so a client that then resumes would meet
        # the same error for ever. It gets the `response.failed` behind it.
        after = self._after + 1 if event["type"] == "error" else self._after
        if self.streamed and event["sequence_number"] > after:
            self._frames.append(sse.json_frame(event, name=event["type"]))
