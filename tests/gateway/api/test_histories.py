"""Sessions of agents go on through a real pool, whatever their histories hold."""

import json

import pytest

from tests.support.conversations import FUNCTION_CALL, TOOL_USE, anthropic, said, text
from tests.support.http import ask, payloads
from tests.support.pictures_sent import data_url, encoded, picture
from tests.support.teams import log_lines, using
from tests.support.wire import Wire
from tokenwire.bus import keys

PNG = picture(size=(1, 1))
PNG_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(PNG)}}  # fmt: skip
# As Claude Code's Read and Codex's view_image leave them.
READ = [
    said("assistant", [TOOL_USE]),
    said("user", [{"type": "tool_result", "tool_use_id": "c", "content": [PNG_BLOCK]}]),
]
VIEWED = [
    FUNCTION_CALL,
    {
        "type": "function_call_output",
        "call_id": "c",
        "output": [{"type": "input_image", "image_url": data_url(PNG), "detail": "high"}],
    },
]


@pytest.mark.parametrize(
    ("route", "field", "fetched"), [("messages", "messages", READ), ("responses", "input", VIEWED)]
)
def test_a_session_goes_on_after_its_tool_has_read_an_image(teams, route, field, fetched):
    history = [*ask("Look at a.png"), *fetched]
    for turn in range(3):
        name = f"{route}-{turn}"
        answer = teams.gateway.http.post(
            f"/v1/{route}",
            content=json.dumps({field: history, "max_tokens": 2}),
            headers=using("plain-key") | {"x-request-id": name},
        )
        assert answer.status_code == 200, answer.text
        history += [said("assistant", "So."), said("user", "buy rope \ud83e")]
    assert log_lines(teams.gateway, request_id=f"{route}-0")[0]["left_out"] == 1
    assert not teams.redis.client.keys(keys.IMAGE + "*")


def message(system, messages, **fields):
    answer = system.gateway.http.post("/v1/messages", json={"messages": messages, **fields})
    assert answer.status_code == 200, answer.text
    return answer.json()


def test_no_tokens_warm_the_cache(system):
    warmed = message(system, ask("warm " * 30), max_tokens=0)
    assert (warmed["content"], warmed["stop_reason"]) == ([], "max_tokens")
    assert warmed["usage"]["output_tokens"] == 0
    assert (
        message(system, ask("warm " * 30), max_tokens=1)["usage"]["cache_read_input_tokens"] >= 128
    )


def test_omitted_thinking_comes_back_through_its_signature(system):
    opening = ask(system.script("<think>", "Hm é", "</think>", "red").prompt)
    hidden = {"type": "adaptive", "display": "omitted"}
    content = message(system, opening, max_tokens=40, thinking=hidden)["content"]
    assert content[0]["thinking"] == ""
    (_, answered, _) = anthropic(
        {"messages": [*opening, said("assistant", content), *ask("So?")]}
    ).messages
    assert (answered.reasoning_content, answered.content) == ("Hm é", "red")


def test_use_chat_goes_on_from_a_message_that_has_only_reasoning(system):
    parts = {"user": text(system.script("red").prompt), "assistant": text("H", "reasoning")}
    messages = [{"role": role, "parts": [part]} for role, part in parts.items()]
    body = {"id": "thought", "messages": messages, "continue_final_message": True}
    chunks = payloads(system.gateway.http.post("/v1/ui/chat", json=body).text.split("\n"))
    assert [each["delta"] for each in chunks if "delta" in each] == ["red"]


def test_a_turn_that_fails_takes_its_unstored_parent_along(system):
    def turn(**fields):
        wire.send("response.create", store=False, max_output_tokens=1, **fields)
        while (event := wire.receive())["type"] not in (
            "error",
            "response.incomplete",
            "response.completed",
        ):
            pass
        return event.get("response") or event["error"]

    unasked = [{"type": "function_call_output", "call_id": "nobody", "output": "a"}]
    with Wire(f"ws://127.0.0.1:{system.gateway.port}/v1/responses") as wire:
        for bad, cause in ((unasked, "'nobody'"), ("a" * 3000, "context")):
            parent = {"previous_response_id": turn(input="Hi")["id"]}
            assert cause in turn(input=bad, stream_id="fork", **parent)["message"]
            assert "output" in turn(input="More", **parent)
            assert cause in turn(input=bad, **parent)["message"]
            assert turn(input="More", **parent)["code"] == "previous_response_not_found"


@pytest.mark.parametrize(("path", "status"), [("/v1/responses/compact", 405), ("/v1/batches", 404)])
def test_a_route_that_we_lack_is_named_as_unsupported(system, path, status):
    answer = system.gateway.http.post(path, json={})
    assert answer.status_code == status
    assert f"POST {path}: this route is unsupported" in answer.json()["error"]["message"]


def test_refusals_have_the_words_that_clients_act_on(system):
    def refusal(route, content):
        body = {"messages": ask(content), "max_tokens": 1}
        return system.gateway.http.post(f"/v1/{route}", json=body).json()["error"]["message"]

    assert refusal("messages", [PNG_BLOCK]) == "tiny does not support image input."
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    assert refusal("messages", [pdf]).endswith("does not support PDF input")
    overflow = refusal("chat/completions", "a" * 3000)
    assert "maximum context length is 2048 tokens" in overflow  # LiteLLM
    assert "prompt is too long" in overflow  # LangChain
