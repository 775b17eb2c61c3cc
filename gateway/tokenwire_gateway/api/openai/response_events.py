"""A generation's log as a Response and its events.

The translation depends on the log alone, so every gateway gives an event the same number.
"""

from typing import ClassVar

from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Event, failure_of
from tokenwire_gateway.api.openai.chat import chat_scores
from tokenwire_gateway.api.openai.choices import finish_reason
from tokenwire_gateway.api.openai.errors import OpenAIErrors

# For each type of item: its id's prefix, and the name in its events of the text that it holds.
_ITEMS = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class ResponseEvents(OpenAIErrors):
    """Translates one generation for the Responses API, and builds up its response object."""

    field_names: ClassVar = {"json_schema": "text.format", "messages": "input"}

    def __init__(self, id: str, description: Event, streamed: bool, after: int = -1) -> None:
        self.streamed = streamed
        self.response: Event = {"id": id, "object": "response", **description, "output": []}
        self.response |= {"error": None, "incomplete_details": None, "usage": None}
        self._after = after
        self._sequence_number = -1
        self._frames: list[bytes] = []
        self._open_item: Event | None = None
        self._pieces: list[str] = []
        self._scores: list[Event] = []
        self._unsent_scores: list[Event] = []
        self._done: Event = {}
        self._reasoning_tokens = 0

    def add(self, index: int, event: Event) -> bytes:
        if event["type"] == "accepted":
            self.response["model"] = event["model"]
            background = self.response["background"]
            self._emit_status("created", "queued" if background else "in_progress")
            if background:
                self._emit_status("queued", "queued")
        elif event["type"] == "started":
            self._emit_status("in_progress", "in_progress")
        elif event["type"] in ("token", "done"):
            self._add_deltas(event)
        if event["type"] == "done":
            self._finish(event)
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames

    def snapshot(self) -> Event:
        self._fill_item()
        return self.response

    def body(self) -> Event:
        if "error" in self._done:
            raise failure_of(self._done, self.field_names)
        return self.response

    def _emit(self, kind: str, **fields: object) -> None:
        self._sequence_number += 1
        if self.streamed and self._sequence_number > self._after:
            event = {"type": f"response.{kind}", "sequence_number": self._sequence_number, **fields}
            self._frames.append(sse.json_frame(event, name=f"response.{kind}"))

    def _emit_status(self, kind: str, status: str) -> None:
        self.response["status"] = status
        self._emit(kind, response=self.response)

    def _add_deltas(self, event: Event) -> None:
        if event.get("reasoning"):
            self._append("reasoning", event["reasoning"])
            if event["type"] == "token":
                self._reasoning_tokens += 1
        elif "tool_calls" not in event:
            self._unsent_scores += chat_scores(event)
        calls = event.get("tool_calls", [])
        # The rest of an open call comes before any text, and a new call after it.
        if calls and "id" not in calls[0]:
            self._append("function_call", calls[0]["function"]["arguments"])
            calls = calls[1:]
        if event["text"]:
            self._append("message", event["text"])
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            self._begin_item("function_call", call_id=call["id"], name=name, arguments="")
            if arguments:
                self._append("function_call", arguments)

    def _item_position(self) -> Event:
        item = self.response["output"][-1]
        position = {"item_id": item["id"], "output_index": len(self.response["output"]) - 1}
        return position | ({"content_index": 0} if "content" in item else {})

    def _begin_item(self, kind: str, **fields: object) -> None:
        self._end_item("completed")
        prefix, text_name = _ITEMS[kind]
        output = self.response["output"]
        id = f"{prefix}_{self.response['id'].removeprefix('resp_')}_{len(output)}"
        item: Event = {"id": id, "type": kind, "status": "in_progress", **fields}
        if kind != "function_call":
            item["content"] = []
        if kind == "message":
            item["role"] = "assistant"
        elif kind == "reasoning":
            item["summary"] = []
        self._open_item, self._pieces, self._scores = item, [], []
        output.append(item)
        self._emit("output_item.added", output_index=len(output) - 1, item=item)
        if "content" in item:
            extras: Event = {"annotations": [], "logprobs": []} if kind == "message" else {}
            item["content"].append({"type": text_name, "text": "", **extras})
            self._emit("content_part.added", **self._item_position(), part=item["content"][0])

    def _append(self, kind: str, text: str) -> None:
        if not self._open_item or self._open_item["type"] != kind:
            self._begin_item(kind)
        self._pieces.append(text)
        scores, self._unsent_scores = self._unsent_scores, []
        self._scores += scores
        extras = {"logprobs": scores} if kind == "message" else {}
        self._emit(f"{_ITEMS[kind][1]}.delta", **self._item_position(), delta=text, **extras)

    def _fill_item(self) -> Event:
        """Put the text so far into the open item. Returns the fields of its `.done` event."""
        if not (item := self._open_item):
            return {}
        text = "".join(self._pieces)
        if item["type"] == "function_call":
            item["arguments"] = text
            return {"name": item["name"], "arguments": text}
        fields: Event = {"text": text}
        if item["type"] == "message":
            fields["logprobs"] = self._scores
        item["content"][0] |= fields
        return fields

    def _end_item(self, status: str) -> None:
        if not (item := self._open_item):
            return
        position = self._item_position()
        self._emit(f"{_ITEMS[item['type']][1]}.done", **position, **self._fill_item())
        if "content" in item:
            self._emit("content_part.done", **position, part=item["content"][0])
        item["status"], self._open_item = status, None
        self._emit("output_item.done", output_index=position["output_index"], item=item)

    def _finish(self, done: Event) -> None:
        self._done, usage = done, done["usage"]
        self.response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {
                "cached_tokens": usage["cached_tokens"],
                "cache_write_tokens": 0,
            },
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
        }
        kind = status = "completed"
        if "error" in done:
            kind = status = "failed"
            code = "invalid_prompt" if done["seq"] == 1 and "param" in done["error"] else None
            # The API's codes are fixed, so ours goes in the message.
            message = str(failure_of(done, self.field_names))
            self.response["error"] = {"code": code or "server_error", "message": message}
        elif done["finish_reason"] == "user_stopped":
            kind, status = "incomplete", "cancelled"  # the API has no event for it
        elif finish_reason(done) == "length":
            kind = status = "incomplete"
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        if status == "completed" and not self.response["output"]:
            self._begin_item("message")
        self._end_item("completed" if status == "completed" else "incomplete")
        self._emit_status(kind, status)
