"""A generation's events as the chunks of the AI SDK's UI message stream."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from pydantic_core import from_json, to_json
from starlette.responses import Response

from tokenwire.errors import TokenwireError
from tokenwire.parts import Parts
from tokenwire_gateway.api import sse
from tokenwire_gateway.api.answer import Event, failure_of
from tokenwire_gateway.api.ui_chat.messages import Part
from tokenwire_gateway.streams.endings import CUT_SHORT
from tokenwire_gateway.web.errors import error_response

_END = sse.frame(b"[DONE]")


class UiMessageStream:
    """Streams one step of an assistant's message, after a replay of its `earlier` parts."""

    streamed = True
    field_names: ClassVar[Mapping[str, str]] = {}

    def __init__(self, message_id: str, earlier: Sequence[Part] = ()) -> None:
        self._message_id, self._earlier = message_id, earlier
        self._open_part: tuple[str, str] | None = None  # its kind and id
        self._calls = Parts()
        self._call_ids: list[str] = []

    def add(self, index: int, event: Event) -> bytes:
        if "error" in event:
            raise failure_of(event, self.field_names)
        frames = b"".join(map(sse.json_frame, self._chunks(event)))
        return frames + _END if event["type"] == "done" else frames

    def body(self) -> Event:
        raise NotImplementedError("useChat always streams")

    def error_frame(self, error: TokenwireError) -> bytes:
        return sse.json_frame({"type": "error", "errorText": str(error)}) + _END

    def error_response(self, error: TokenwireError) -> Response:
        return error_response(error)

    def _chunks(self, event: Event) -> Iterator[Event]:
        match event["type"]:
            case "accepted":
                # The null clears what an earlier step of the message has set.
                metadata = {
                    "generation": event["id"],
                    "model": event["model"],
                    "finish_reason": None,
                }
                yield {"type": "start", "messageId": self._message_id, "messageMetadata": metadata}
                for number, part in enumerate(self._earlier):
                    yield from _replay(part, f"earlier-{number}")
                yield {"type": "start-step"}
            case "queued":
                position = {"position": event["position"]}
                yield {"type": "data-queue", "data": position, "transient": True}
            case "token":
                yield from self._deltas(event)
            case "done":
                yield from self._deltas(event)
                yield from self._finish(event)

    def _deltas(self, event: Event) -> Iterator[Event]:
        for kind in ("reasoning", "text"):
            if not event.get(kind):
                continue
            if not self._open_part or self._open_part[0] != kind:
                yield from self._close_part()
                self._open_part = (kind, f"{kind}-{event['seq']}")
                yield {"type": f"{kind}-start", "id": self._open_part[1]}
            yield {"type": f"{kind}-delta", "id": self._open_part[1], "delta": event[kind]}
        for delta in event.get("tool_calls", ()):
            self._calls.add({"tool_calls": [delta]})
            if "id" in delta:
                self._call_ids.append(delta["id"])
                yield from self._close_part()
                name = delta["function"]["name"]
                yield {"type": "tool-input-start", "toolCallId": delta["id"], "toolName": name}
            if text := delta["function"]["arguments"]:
                id = self._call_ids[delta["index"]]
                yield {"type": "tool-input-delta", "toolCallId": id, "inputTextDelta": text}

    def _close_part(self) -> Iterator[Event]:
        if self._open_part:
            kind, id = self._open_part
            self._open_part = None
            yield {"type": f"{kind}-end", "id": id}

    def _finish(self, done: Event) -> Iterator[Event]:
        yield from self._close_part()
        reason = done["finish_reason"]
        if reason in ("eos_token", "stop_sequence"):
            ending = "tool-calls" if self._call_ids else "stop"
            # Only now: a page runs these and sends its next request, which a stop must not cause.
            yield from map(_whole_call, self._calls.tool_calls)
        else:
            ending = "length" if reason in CUT_SHORT else "other"
        metadata = {name: done[name] for name in ("finish_reason", "usage", "timings")}
        yield {"type": "finish-step"}
        yield {"type": "finish", "finishReason": ending, "messageMetadata": metadata}


def _whole_call(call: Event) -> Event:
    head = {"toolCallId": call["id"], "toolName": call["function"]["name"]}
    arguments = call["function"]["arguments"] or "{}"
    try:
        parsed = from_json(arguments, allow_inf_nan=False)
    except ValueError as error:
        problem = f"the arguments are not valid JSON: {error}"
        return {"type": "tool-input-error", **head, "input": arguments, "errorText": problem}
    return {"type": "tool-input-available", **head, "input": parsed}


def _replay(part: Part, id: str) -> Iterator[Event]:
    """The chunks that make a part again. On a resume, useChat empties the message first."""
    if part.type == "step-start":
        yield {"type": "start-step"}
    elif part.type in ("text", "reasoning"):
        yield {"type": f"{part.type}-start", "id": id}
        yield {"type": f"{part.type}-delta", "id": id, "delta": part.text}
        yield {"type": f"{part.type}-end", "id": id}
    elif part.type.startswith("data-"):
        yield {"data": part.data} | part.model_dump(include={"type", "id"}, exclude_none=True)
    elif part.is_tool:
        call = {"toolCallId": part.toolCallId}
        dynamic = part.type == "dynamic-tool"
        yield {"type": "tool-input-start", **call, "toolName": part.tool_name, "dynamic": dynamic}
        # As a delta, since `tool-input-available` would have the page run the tool again.
        yield {"type": "tool-input-delta", **call, "inputTextDelta": to_json(part.input).decode()}
        if part.state == "output-available":
            yield {"type": "tool-output-available", **call, "output": part.output}
        elif part.result is not None:
            yield {"type": "tool-output-error", **call, "errorText": part.result}
