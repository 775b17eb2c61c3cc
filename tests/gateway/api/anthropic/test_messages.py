"""Anthropic's Messages API, through its own SDK."""

import json
from itertools import groupby
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.http import CALL, WEATHER, ask, stream
from tests.support.teams import mint
from tests.support.wire import text_of

TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
BASE = {"model": "tiny", "max_tokens": 300}


class Forecast(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


@pytest.fixture
def claude(system):
    with anthropic.Anthropic(base_url=system.gateway.url, api_key="unused", max_retries=0) as sdk:
        yield sdk


@pytest.fixture(params=["whole", "streamed"])
def create(request, claude):
    def streamed(**options):
        with claude.messages.stream(**BASE | options) as events:
            return events.get_final_message()

    def whole(**options):
        return claude.messages.create(**BASE | options)

    return streamed if request.param == "streamed" else whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_the_events_come_named_in_order_and_fit_the_sdks_types(system):
    messages = ask(system.script("<think>Hm</think>Well", CALL).prompt)
    body = BASE | {"messages": messages, "tools": TOOLS}
    answer = system.gateway.http.post("/v1/messages?beta=true", json=body | {"stream": True})
    frames = [frame.split("\n") for frame in answer.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    events = [event for event in events if event["type"] != "ping"]
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    steps = [step for step, _ in groupby((e["type"], e.get("index")) for e in events)]
    blocks = [(f"content_block_{s}", i) for i in range(3) for s in ("start", "delta", "stop")]
    assert steps == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    pieces = [e["delta"]["partial_json"] for e in events if "partial_json" in e.get("delta", ())]
    assert (len(pieces) > 10, json.loads("".join(pieces))) == (True, {"city": "Oslo"})
    Message.model_validate(system.gateway.http.post("/v1/messages", json=body).json())


def test_one_seed_gives_the_sockets_text(create, wire):
    expected = text_of(wire.generate(messages=ask("Hello"), seed=-11, top_p=0.9, max_tokens=40))
    message = create(messages=ask("Hello"), max_tokens=40, extra_body={"seed": -11, "top_p": 0.9})
    assert (len(expected) > 20, message.content[0].text) == (True, expected)


def test_a_tool_loop_with_thinking(system, create):
    said = system.script("<think>Hm</think>Well", CALL, "\n", CALL.replace("Oslo", "Rome"))
    messages = ask(said.prompt)
    first = create(messages=messages, tools=TOOLS, thinking={"type": "adaptive"})
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm", "Well", "tool_use")
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    # The next script plays only if the result that names it reaches the prompt.
    contents = ["Rain", [{"type": "text", "text": system.script("Sunny").prompt}]]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(calls, contents, strict=True)
    ]
    messages += [{"role": "assistant", "content": first.content}, *ask(results)]
    second = create(messages=messages, tools=TOOLS)
    assert ([block.text for block in second.content], second.stop_reason) == (["Sunny"], "end_turn")


def test_the_sdks_tool_runner(system, claude):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather."""
        return system.script(f"Sunny in {city}").prompt

    runner = claude.beta.messages.tool_runner(
        **BASE, messages=ask(system.script(CALL).prompt), tools=[weather]
    )
    assert runner.until_done().content[0].text == "Sunny in Oslo"


def test_tool_choices(system, claude):
    def choose(prompt, **choice):
        return claude.messages.create(**BASE, messages=ask(prompt), tools=TOOLS, tool_choice=choice)

    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        forced = choose("Hi", **choice, disable_parallel_tool_use=True)
        assert ([block.name for block in forced.content], forced.stop_reason) == (
            ["weather"],
            "tool_use",
        )
    twice = system.script(CALL, CALL).prompt
    one = choose(twice, type="auto", disable_parallel_tool_use=True)
    assert (len(one.content), one.stop_reason, one.stop_sequence) == (1, "tool_use", None)
    assert choose(twice, type="none").content[0].text == CALL * 2


def test_the_count_is_exact_and_the_cache_is_left_out_of_input_tokens(system, claude, create):
    def call(header):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: {header}"}
        brief = {"type": "text", "text": "Be brief. " * 9, "cache_control": {"type": "ephemeral"}}
        return {"system": [billing, brief], "tools": TOOLS, "messages": ask(script.prompt)}

    script = system.script("red")
    count = claude.messages.count_tokens(model="tiny", **call("cch=1")).input_tokens
    assert script.entered == 0
    assert prompt_tokens(create(**call("cch=22"))) == count
    again = create(**call("cch=333"))
    assert (prompt_tokens(again), again.usage.output_tokens) == (count, 2)
    assert again.usage.input_tokens <= 32
    long = claude.messages.count_tokens(model="tiny", messages=ask("a" * 5000)).input_tokens
    assert long == claude.messages.count_tokens(model="tiny", messages=ask("a")).input_tokens + 4999


def test_the_reason_for_each_end(system, create):
    def end(prompt, **options):
        message = create(messages=ask(prompt), **options)
        return message.content[-1].text, message.stop_reason, message.stop_sequence

    prompt = system.script("ab.cd").prompt
    assert end(prompt) == ("ab.cd", "end_turn", None)
    assert end(prompt, stop_sequences=["x", ".c"]) == ("ab", "stop_sequence", ".c")
    assert end(prompt, max_tokens=2) == ("ab", "max_tokens", None)
    assert end("a" * 2014 + prompt)[1] == "model_context_window_exceeded"


def test_a_stopped_reply_says_so(system, claude):
    messages = ask(system.script("a", endless=True).prompt)
    with claude.messages.stream(model="tiny", max_tokens=2000, messages=messages) as events:
        system.other_gateway.http.post(f"/v1/generations/{next(events).message.id}/stop")
        assert events.get_final_message().stop_reason == "user_stopped"


def test_a_call_that_is_cut_or_malformed_never_passes_for_whole(system, create):
    cut = create(messages=ask(system.script(CALL).prompt), tools=TOOLS, max_tokens=58)
    assert (cut.content[0].input, cut.stop_reason) == ({}, "max_tokens")
    malformed = system.script(CALL.replace('"Oslo"', "Oslo")).prompt
    with pytest.raises(anthropic.APIStatusError, match="input for weather is no JSON object"):
        create(messages=ask(malformed), tools=TOOLS)


def test_structured_output(claude):
    parsed = claude.messages.parse(**BASE, messages=ask("Where?"), output_format=Forecast)
    assert isinstance(parsed.parsed_output, Forecast)
    for fields in ({"regex": "Rome"}, {"grammar": 'root ::= "Rome"'}):
        message = claude.messages.create(**BASE, messages=ask("Where?"), extra_body=fields)
        assert message.content[0].text == "Rome"


def test_a_last_assistant_message_goes_on(claude):
    def count(*messages):
        return claude.messages.count_tokens(model="tiny", messages=messages).input_tokens

    assert count(*ask("Hi"), {"role": "assistant", "content": "Well"}) == count(*ask("Hi")) + 4
    assert count(*ask("Hi"), {"role": "assistant", "content": ""}) == count(*ask("Hi"))


def test_omitted_thinking_is_not_shown(system, create):
    messages = ask(system.script("<think>Hm</think>Well").prompt)
    thought, text = create(
        messages=messages, thinking={"type": "adaptive", "display": "omitted"}
    ).content
    assert (thought.thinking, bool(thought.signature), text.text) == ("", True, "Well")


def test_a_failure_in_mid_reply_is_an_error(system, create):
    messages = ask(system.script("abc", fault="raise", fault_at=2).prompt)
    with pytest.raises(anthropic.APIStatusError, match="the model failed"):
        create(messages=messages)
    events = stream(system.gateway, "messages", BASE | {"messages": messages})
    assert (events[-1]["type"], events[-1]["error"]["type"]) == ("error", "api_error")
    assert "message_stop" not in [event["type"] for event in events]


def test_a_retry_under_an_idempotency_key_is_generated_once(system, claude):
    script = system.script("red")
    call = BASE | {
        "messages": ask(script.prompt),
        "extra_headers": {"Idempotency-Key": script.prompt},
    }
    assert claude.messages.create(**call) == claude.messages.create(**call)
    assert script.computed == 2
    with pytest.raises(anthropic.ConflictError) as raised:
        claude.messages.create(**call | {"max_tokens": 1})
    assert raised.value.response.headers["x-should-retry"] == "false"


IMAGE = {"type": "image", "source": {"type": "url", "url": "x"}}
REFUSED = [
    ({"max_tokens": None}, 400, "max_tokens: required"),
    ({"messages": []}, 400, "messages: list should have at least 1"),
    ({"messages": ask([IMAGE])}, 400, "tiny does not support image input."),
    ({"messages": ask([{"type": "tool_use", "id": "a", "name": "f", "input": {}}])}, 400, "of the assistant"),
    ({"messages": ask("a" * 3000)}, 400, "prompt is too long"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "'web_search_20250305'"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, 400, "tool_choice.name: required"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "time"}}, 400, "needs the tool 'time'"),
    ({"mcp_servers": [{"url": "x"}]}, 400, "mcp_servers: not supported"),
    ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "wine"}}}}, 400, "output_config.format: can't be compiled"),
    ({"response_format": {"type": "json_object"}}, 400, "response_format: not supported"),
    ({"structured_outputs": {"choice": ["a"]}}, 400, "structured_outputs: not supported"),
    ({"guided_choice": ["a"]}, 400, "guided_choice: not supported"),
    ({"model": "claude"}, 404, "choose from tiny"),
]  # fmt: skip


@pytest.mark.parametrize(("fields", "status", "message"), REFUSED, ids=lambda v: ascii(v)[-30:])
def test_a_refusal_has_anthropics_shape(system, fields, status, message):
    body = BASE | {"messages": ask("Hi"), "stream": True} | fields
    answer = system.gateway.http.post("/v1/messages", json=body)
    kind = {400: "invalid_request_error", 404: "not_found_error"}[status]
    assert (answer.status_code, answer.json()["type"]) == (status, "error")
    assert answer.json()["error"]["type"] == kind
    assert message in answer.json()["error"]["message"]


def test_so_has_what_never_reaches_a_route(system):
    http = system.gateway.http
    answers = [
        http.post("/v1/messages", content=b"{"),
        http.post("/v1/messages/count_tokens", content=b"[]"),
        http.get("/v1/messages"),
        http.post("/v1/messages/batches"),
        http.post("/v1/messages", headers={"Origin": "https://other.example"}),
    ]
    assert [answer.status_code for answer in answers] == [400, 400, 405, 404, 403]
    assert [answer.json().get("type") for answer in answers] == ["error"] * 5


def test_keys_and_a_tokens_system_prompt(teams):
    def count(credential, **options):
        call = {"model": "tiny", "max_tokens": 1, "messages": ask("Hi")} | options
        with anthropic.Anthropic(base_url=teams.gateway.url, max_retries=0, **credential) as sdk:
            return prompt_tokens(sdk.messages.create(**call))

    with pytest.raises(anthropic.AuthenticationError) as raised:
        count({"api_key": "wrong"})
    body = raised.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "authentication_error")
    token = {"auth_token": mint(teams.gateway, "plain-key", "ada", system="Be brief.")}
    assert count(token) == count({"api_key": "plain-key"}, system="Be brief.")
    late = [*ask("Hi"), {"role": "system", "content": "Be long."}]
    for options in ({"system": "Be long."}, {"messages": late}):
        with pytest.raises(anthropic.PermissionDeniedError, match="permission_error"):
            count(token, **options)
