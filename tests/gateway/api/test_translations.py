"""What each dialect makes of a generation's events. No process is started."""

import asyncio
import json
from typing import get_args

import pytest

from tokenwire import TokenwireError
from tokenwire.protocol import FinishReason, encode, outcome_of
from tokenwire_gateway.api.anthropic.events import MessageEvents
from tokenwire_gateway.api.anthropic.request import MessageRequest
from tokenwire_gateway.api.event_stream import EventStream
from tokenwire_gateway.api.openai.chat import ChatRequest, _Chat
from tokenwire_gateway.api.openai.completions import CompletionRequest, _Completions
from tokenwire_gateway.api.openai.responses.events import ResponseEvents
from tokenwire_gateway.api.openai.responses.request import ResponseRequest
from tokenwire_gateway.api.openai.responses.route_data import ResponseData
from tokenwire_gateway.api.ui_chat.chunks import UiMessageStream
from tokenwire_gateway.streams.reply import ReplyReader

HI = [{"role": "user", "content": "Hi"}]
USAGE = {"prompt_tokens": 5, "cached_tokens": 2, "completion_tokens": 9}
FAILURE = {"code": "engine_error", "message": "it broke"}


def call(arguments="", id=None):
    """A token that opens the call `id`, or goes on with the open one."""
    if id is None:
        return {"tool_calls": [{"index": 0, "function": {"arguments": arguments}}]}
    function = {"name": "f", "arguments": arguments}
    return {"tool_calls": [{"index": 0, "id": id, "type": "function", "function": function}]}


def log(*deltas, reason="eos_token", started=True, **done):
    events = [("accepted", {"model": "m"}), *[("started", {"prompt_tokens": 5})] * started]
    events += [("token", {"token_id": 1, "text": ""} | delta) for delta in deltas]
    ending = {"finish_reason": reason, "text": "", "usage": USAGE, "timings": {"total_ms": 1}}
    events.append(("done", ending | done))
    return [encode(kind, id="g", seq=seq, **fields) for seq, (kind, fields) in enumerate(events)]


THINKS_SAYS_CALLS = log({"reasoning": "Hm"}, {"text": "A"}, {"text": "B"}, call('{"x"', "c"), call(":1}"))  # fmt: skip


def messages(stream=True, **fields):
    request = MessageRequest(messages=HI, stream=stream, **{"max_tokens": 9} | fields)
    return MessageEvents("msg_g", request)


def responses(stream=True, after=-1, **fields):
    tools = [{"type": "function", "name": "f"}]
    description = ResponseRequest(input="Hi", **{"tools": tools} | fields).description({})
    return ResponseEvents("resp_g", ResponseData(description), stream, after)


def ui():
    return UiMessageStream("u")


def chat(stream=True):
    return _Chat(ChatRequest(messages=HI, stream=stream))


def completions(stream=True):
    request = CompletionRequest(prompt="Hi", stream=stream)
    return _Completions(request, request.requests(claimed=False))


def streamed(translator, frames):
    asyncio.run(translator.take(0, frames))
    lines = b"".join(translator.unsent).splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def whole(translator, frames):
    assert streamed(translator, frames) == []
    return translator.whole()


class Recorder(ReplyReader):
    """Writes `<kind`, each piece, `>` or `cut>`, and the outcome."""

    def __init__(self, frames):
        super().__init__()
        self.seen = []
        for frame in frames:
            self.read(json.loads(frame))

    def on_block_start(self, block):
        self.seen.append(f"<{block.call_id or block.kind}")

    def on_delta(self, block, piece):
        self.seen.append(piece)

    def on_block_end(self, block, cut_short):
        self.seen.append("cut>" if cut_short else ">")

    def on_end(self, done, outcome):
        self.seen.append(outcome)


# fmt: off
@pytest.mark.parametrize(("frames", "expected"), [
    (log(), "completed"),
    (log({}, {"text": "a"}, {}, {"text": "b"}), "<text a b > completed"),
    (log({"text": "a"}, text="held", reason="max_length"), "<text a held cut> incomplete"),
    (log({"reasoning": "r", "text": "a"}, {"reasoning": "s"}), "<reasoning r > <text a > <reasoning s > completed"),
    (log(call("", "c"), call("{"), reason="user_stopped"), "<c { cut> cancelled"),
    (log({"text": "a"} | call("{}", "c")), "<text a > <c {} > completed"),
    (log(call("{", "c"), {"text": "a"} | call("}")), "<c { } > <text a > completed"),
    (log(call("{", "c"), {"reasoning": "r"} | call("}")), "<c { } > <reasoning r > completed"),
    (log(call("{", "c"), {"tool_calls": call("}")["tool_calls"] + call("[", "d")["tool_calls"]}), "<c { } > <d [ > completed"),
])
def test_a_reply_is_read_as_blocks(frames, expected):
    assert " ".join(Recorder(frames).seen) == expected


# In the words of OpenAI's choices, with the native reason, and of Responses, Anthropic and useChat.
@pytest.mark.parametrize(("reason", "choice", "native", "status", "stop_reason", "finish"), [
    ("eos_token", "stop", None, "completed", "end_turn", "stop"),
    ("stop_sequence", "stop", None, "completed", "stop_sequence", "stop"),
    ("max_length", "length", None, "incomplete", "max_tokens", "length"),
    ("max_nfe", "length", "max_nfe", "incomplete", "max_tokens", "length"),
    ("repetition", "length", "repetition", "incomplete", "max_tokens", "length"),
    ("user_stopped", "stop", "user_stopped", "cancelled", "user_stopped", "other"),
    ("of_a_newer_worker", "length", "of_a_newer_worker", "incomplete", "max_tokens", "length"),
])
def test_each_dialect_names_an_end(reason, choice, native, status, stop_reason, finish):
    matched = {"stop_sequence": "!"} if reason == "stop_sequence" else {}
    frames = log({"text": "a"}, reason=reason, **matched)
    for route in (chat, completions):
        for last in (streamed(route(), frames)[-1], whole(route(False), frames)):
            (ended,) = last["choices"]
            assert (ended["finish_reason"], ended.get("native_finish_reason")) == (choice, native)
    assert whole(responses(False), frames)["status"] == status
    assert whole(messages(False, stop_sequences=["!"]), frames)["stop_reason"] == stop_reason
    assert streamed(ui(), frames)[-1]["finishReason"] == finish
# fmt: on


@pytest.mark.parametrize("reason", get_args(FinishReason))
@pytest.mark.parametrize("dialect", [chat, completions, messages, ui])
def test_a_reply_fails_exactly_if_its_outcome_says_so(dialect, reason):
    if outcome_of(reason) != "failed":
        assert "error" not in streamed(dialect(), log(reason=reason))[-1]
        return
    with pytest.raises(TokenwireError, match="engine_error: it broke"):
        streamed(dialect(), log(reason=reason, error=FAILURE))


def test_a_message_and_its_events():
    events = streamed(messages(), THINKS_SAYS_CALLS)
    assert [
        (each["type"].removeprefix("content_block_"), each.get("index")) for each in events
    ] == [
        ("message_start", None),
        *[("start", 0), ("delta", 0), ("delta", 0), ("stop", 0)],
        *[("start", 1), ("delta", 1), ("delta", 1), ("stop", 1)],
        *[("start", 2), ("delta", 2), ("delta", 2), ("stop", 2)],
        *[("message_delta", None), ("message_stop", None)],
    ]
    message = whole(messages(False), THINKS_SAYS_CALLS)
    assert message["content"] == [
        {"type": "thinking", "thinking": "Hm", "signature": "msg_g"},
        {"type": "text", "text": "AB"},
        {"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}},
    ]
    assert message["stop_reason"] == "tool_use"
    assert list(message["usage"].values()) == [3, 0, 2, 9]


def test_a_message_tells_a_full_context_and_starts_even_if_stopped_in_the_queue():
    full = whole(messages(False, max_tokens=10), log(reason="max_length"))
    assert full["stop_reason"] == "model_context_window_exceeded"
    events = streamed(messages(), log(reason="user_stopped", started=False))
    assert [each["type"] for each in events] == ["message_start", "message_delta", "message_stop"]


def test_a_response_and_its_events():
    events = streamed(responses(), THINKS_SAYS_CALLS)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert [each["delta"] for each in events if "delta" in each] == ["Hm", "A", "B", '{"x"', ":1}"]
    response = events[-1]["response"]
    thought, said, called = response["output"]
    assert [item["content"][0]["text"] for item in (thought, said)] == ["Hm", "AB"]
    assert (called["call_id"], called["name"], called["arguments"]) == ("c", "f", '{"x":1}')
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 1}
    resumed = streamed(responses(after=6), THINKS_SAYS_CALLS)
    assert resumed[:-1] == events[7:-1]


def test_a_failed_response_keeps_its_text_and_is_an_error_if_not_streamed():
    frames = log({"text": "a"}, reason="error", error=FAILURE)
    *_, error, failed = streamed(responses(), frames)
    assert (error["code"], failed["type"]) == ("engine_error", "response.failed")
    (item,) = failed["response"]["output"]
    assert (item["status"], item["content"][0]["text"]) == ("incomplete", "a")
    with pytest.raises(TokenwireError, match="it broke"):
        whole(responses(False), frames)


# fmt: off
@pytest.mark.parametrize(("frames", "expected"), [
    (THINKS_SAYS_CALLS, "reasoning-start reasoning-delta reasoning-end text-start text-delta text-delta text-end tool-input-start tool-input-delta tool-input-delta tool-input-available"),
    (log(call("{", "c")), "tool-input-start tool-input-delta tool-input-error"),
    (log(call("{}", "c"), reason="user_stopped"), "tool-input-start tool-input-delta"),
])
def test_the_chunks_of_use_chat(frames, expected):
    kinds = [chunk["type"] for chunk in streamed(ui(), frames)]
    assert kinds == ["start", "start-step", *expected.split(), "finish-step", "finish"]
# fmt: on


def test_a_chat_completion_and_its_chunks():
    deltas = [chunk["choices"][0]["delta"] for chunk in streamed(chat(), THINKS_SAYS_CALLS)]
    assert deltas == [
        *[{"role": "assistant", "content": ""}, {"reasoning_content": "Hm"}],
        *[{"content": "A"}, {"content": "B"}, call('{"x"', "c"), call(":1}"), {}],
    ]
    (choice,) = whole(chat(False), THINKS_SAYS_CALLS)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("AB", "tool_calls")
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"x":1}'


def test_the_protocols_own_stream_relays_each_frame_as_it_is():
    assert streamed(EventStream(0), THINKS_SAYS_CALLS) == list(map(json.loads, THINKS_SAYS_CALLS))
