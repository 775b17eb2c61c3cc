"""/v1/ui/chat on the wire. tests/browser/test_react_example.py has the real useChat."""

import json
import secrets
import signal
from contextlib import contextmanager

import httpx
import pytest

from tests.support.cluster import wait_for
from tests.support.http import CALL, TOOLS, payloads
from tests.support.models import CONTEXT
from tokenwire_gateway.api.ui_chat.messages import UiMessage


def user(text, id="u1"):
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}


class Chat:
    def __init__(self, gateway):
        self.http, self.id = gateway.http, f"a/b {secrets.token_hex(4)}"
        self.path = f"/v1/ui/chat/{self.id.replace('/', '%2F')}"

    def body(self, *messages, **options):
        return {"id": self.id, "messages": messages, "trigger": "submit-message", **options}

    def send(self, *messages, headers=None, **options):
        return self.http.post("/v1/ui/chat", json=self.body(*messages, **options), headers=headers)

    @contextmanager
    def streaming(self, *messages, **options):
        body = self.body(*messages, **options)
        with self.http.stream("POST", "/v1/ui/chat", json=body) as response:
            assert response.status_code == 200, response.read()
            yield (chunk for line in response.iter_lines() for chunk in payloads([line]))

    def resume(self):
        return self.http.get(f"{self.path}/stream")

    def stop(self, **body):
        return self.http.post(f"{self.path}/stop", json=body or None)


@pytest.fixture
def chat(system):
    return Chat(system.gateway)


def chunks(response):
    assert response.status_code == 200, response.text
    assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
    *found, end = payloads(response.text.split("\n"))
    assert end == "[DONE]"
    return [chunk for chunk in found if chunk["type"] != "data-queue"]


def kinds(found):
    return list(dict.fromkeys(chunk["type"] for chunk in found))


def text(found):
    return "".join(chunk["delta"] for chunk in found if chunk["type"] == "text-delta")


def until(found, kind):
    return next(chunk for chunk in found if chunk["type"] == kind)


def test_a_reply_and_its_replay(system, chat):
    assert chat.resume().status_code == 204
    script = system.script("<think>Hm</think>", "red", CALL)
    found = chunks(chat.send(user(script.prompt), tools=TOOLS))
    assert kinds(found) == [
        *("start", "start-step", "reasoning-start", "reasoning-delta", "reasoning-end"),
        *("text-start", "text-delta", "text-end"),
        *("tool-input-start", "tool-input-delta", "tool-input-available", "finish-step", "finish"),
    ]
    assert until(found, "tool-input-available")["input"] == {"city": "Oslo"}
    assert found[-1]["finishReason"] == "tool-calls"
    assert found[-1]["messageMetadata"]["usage"]["completion_tokens"] == len(script.ids) + 1
    assert chunks(chat.resume()) == found


def test_a_tools_result_extends_the_message_and_a_resume_has_every_step(system, chat):
    call = {"type": "tool-weather", "toolCallId": "c", "input": {"city": "Oslo"}}
    parts = [{"type": "step-start"}, call | {"state": "output-available", "output": 3}]
    messages = user(system.script("red").prompt), {"id": "m", "role": "assistant", "parts": parts}
    found = chunks(chat.send(*messages, tools=TOOLS, messageId="m"))
    assert (found[0]["messageId"], text(found)) == ("m", "red")
    start, *resumed = chunks(chat.resume())
    assert kinds(resumed[:4]) == [
        "start-step",
        "tool-input-start",
        "tool-input-delta",
        "tool-output-available",
    ]
    assert [start, *resumed[4:]] == found


def test_a_call_that_was_cut_short_is_not_run(system, chat):
    script = system.script(CALL)
    found = chunks(chat.send(user(script.prompt), tools=TOOLS, max_tokens=len(script.ids) - 5))
    assert kinds(found)[2:] == ["tool-input-start", "tool-input-delta", "finish-step", "finish"]
    assert found[-1]["finishReason"] == "length"


def test_a_failure_is_an_error_and_never_a_finish(system, chat):
    found = chunks(chat.send(user(system.script("abc", fault="raise", fault_at=2).prompt)))
    assert (text(found), found[-1]["type"]) == ("ab", "error")
    assert found[-1]["errorText"].startswith("engine_error")
    assert chunks(chat.resume()) == found


def test_an_abort_pauses_and_a_resume_carries_on(system, chat):
    script = system.script("a" * 300, gated=True)
    script.allow(5)
    with chat.streaming(user(script.prompt), max_tokens=300) as found:
        start = until(found, "start")
    id = start["messageMetadata"]["generation"]
    system.wait_until_unwatched(id)
    script.allow()
    wait_for(lambda: system.gateway.generation(id)["state"] == "paused")
    chat.http = system.other_gateway.http
    found = chunks(chat.resume())
    assert (found[0], text(found)) == (start, "a" * 300)


def test_a_new_turn_stops_the_one_before_and_a_late_stop_spares_it(system, chat):
    prompt = system.script("a", endless=True).prompt
    with chat.streaming(user(prompt)) as first:
        old = until(first, "start")["messageId"]
        assert chat.send(user(prompt), model="none").status_code == 404
        assert system.gateway.generation(old)["state"] != "done"
        with chat.streaming(user(prompt), user(prompt, "u2")) as second:
            new = until(second, "start")["messageId"]
            assert until(first, "finish")["messageMetadata"]["finish_reason"] == "user_stopped"
            for late in (old, "u1"):
                assert chat.stop(messageId=late).json() == {"id": old, "state": "done"}
            assert chat.stop(messageId="unknown").status_code == 404
            assert system.gateway.generation(new)["state"] != "done"
            assert chat.stop().json()["id"] == new
            assert until(second, "finish")["finishReason"] == "other"


def test_a_retried_turn_is_replayed_and_stops_no_newer_one(system, chat):
    message, headers = user(system.script("red").prompt), {"idempotency-key": chat.id}
    first = chunks(chat.send(message, headers=headers))
    with chat.streaming(user(system.script("a", endless=True).prompt)) as newer:
        id = until(newer, "start")["messageId"]
        assert chunks(chat.send(message, headers=headers)) == first
        until(newer, "text-delta")
        assert chat.stop().json() == {"id": id, "state": "running"}


def test_a_server_starts_the_reply_and_only_its_user_finds_it(system, chat):
    body = {"prompt": system.script("red").prompt, "chat": chat.id, "subject": "ann"}
    id = system.gateway.http.post("/v1/generations", json=body).json()["id"]
    assert (chat.resume().status_code, chat.stop().status_code) == (204, 404)
    found = chunks(chat.http.get(f"{chat.path}/stream", params={"subject": "ann"}))
    assert (found[0]["messageId"], text(found)) == (id, "red")


def test_a_place_in_the_queue_is_told(system, chat):
    prompt = system.script("a", endless=True).prompt
    with system.gateway.client() as client:
        ahead = [client.generate(prompt) for _ in range(8)]
        for stream in ahead:
            next(stream)
        with chat.streaming(user(prompt)) as found:
            place = until(found, "data-queue")
            chat.stop()
    assert place == {"type": "data-queue", "data": {"position": 1}, "transient": True}


def test_a_turn_fits_the_quota_that_the_one_before_fills_and_a_leaving_gateway_breaks_it(system):
    gateway = system.add_gateway(max_open_per_owner=1, drain_timeout=0.1)
    chat, message = Chat(gateway), user(system.script("a", endless=True).prompt)
    with chat.streaming(message, subject="bob") as first:
        until(first, "text-delta")
        with chat.streaming(message, subject="bob") as second:
            until(second, "text-delta")
            gateway.signal(signal.SIGTERM)
            with pytest.raises(httpx.RemoteProtocolError):
                list(second)
    chat.http = system.gateway.http
    assert chat.stop(subject="bob").json()["state"] in ("running", "done")


def test_a_turn_that_is_over_the_rate_limit_spares_the_one_before(system):
    gateway = system.add_gateway(requests_per_minute=1)
    chat, message = Chat(gateway), user(system.script("a", endless=True).prompt)
    with chat.streaming(message, subject="eve") as first:
        until(first, "text-delta")
        assert chat.send(message, subject="eve").status_code == 429
        assert chat.stop(subject="eve").json()["state"] == "running"
    gateway.kill()


def test_bad_input_is_refused_by_name(chat):
    picture = {"role": "user", "parts": [{"type": "file", "mediaType": "image/png", "url": "x"}]}
    for messages, options, problem in (
        ([{"role": "user", "content": "Hi"}], {}, "messages.0.parts: required"),
        ([picture], {}, "messages.0.parts.0: tiny does not support image input"),
        ([{"role": "assistant", "parts": [{"type": "tool-a"}]}], {}, "needs a toolCallId"),
        ([], {}, "messages"),
        ([user("Hi")], {"temprature": 1}, "did you mean temperature"),
        ([user("Hi")], {"count_only": True}, "count_only"),
        ([user("Hi")], {"chat": "another"}, "chat: "),
        ([user("Hi")], {"top_logprobs": 2}, "top_logprobs: useChat's stream has no place"),
        ([user("Hi")], {"id": ""}, "id: "),
    ):
        response = chat.send(*messages, **options)
        assert response.status_code == 400
        assert problem in response.json()["error"]["message"]
    # A 400, or an error chunk if it had to wait for its worker.
    assert "context_length_exceeded" in chat.send(user("z" * CONTEXT)).text


def test_each_step_of_a_message_becomes_chat_messages():
    def tool(id, **fields):
        return {"type": "tool-weather", "toolCallId": id, "input": {"city": id}, **fields}

    parts = [
        {"type": "step-start"},
        {"type": "reasoning", "text": "Hm"},
        tool("a", state="output-available", output={"°C": 3}),
        tool("b", state="output-error", errorText="down", type="dynamic-tool", toolName="weather"),
        tool("c", state="input-available"),
        {"type": "step-start"},
        {"type": "data-chart", "data": [1]},
        {"type": "text", "text": "Cold."},
        {"type": "step-start"},
    ]
    message = UiMessage.model_validate_json(json.dumps({"role": "assistant", "parts": parts}))
    calls = [
        {"id": id, "function": {"name": "weather", "arguments": f'{{"city":"{id}"}}'}}
        for id in "ab"
    ]
    assert [each.model_dump(exclude_unset=True) for each in message.chat_messages(0, False)] == [
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": '{"°C":3}'},
        {"role": "tool", "tool_call_id": "b", "content": "down"},
        {"role": "assistant", "content": "Cold."},
    ]
