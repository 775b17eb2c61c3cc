"""References to earlier items, and the tools that are no plain functions."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.support.http import CALL, WEATHER, ask, stream
from tests.support.node import needs_packages, run_node

FUNCTION = {"type": "function", **WEATHER}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file"}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "Above", "tools": [FUNCTION, PATCH]}
HOSTED = [{"type": kind} for kind in ("web_search", "web_search_preview_2025_03_11", "file_search")]


def call_of(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def request_of(system, response):
    return system.request(response.id)


def test_a_reference_stands_for_its_item(system, sdk, other_sdk):
    opening = ask(system.script("<think>Hm</think>Well", CALL).prompt)
    first = sdk.responses.create(input=opening, tools=[FUNCTION])
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Sun"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    conversations = [
        request_of(system, other_sdk.responses.create(max_output_tokens=1, **fields))["messages"]
        for fields in (
            {"input": [*opening, *references, result]},
            {"input": [*opening, *first.output, result]},
            {"input": [result], "previous_response_id": first.id},
        )
    ]
    assert conversations[0] == conversations[1] == conversations[2]
    turn = conversations[0][1]
    assert (turn["reasoning_content"], turn["content"], len(turn["tool_calls"])) == (
        "Hm",
        "Well",
        1,
    )

    other_sdk.responses.delete(first.id)
    note = "[Left out: an earlier reply, which is no longer stored.]"
    for items, expected in [
        ([*references[:2], *ask("And?")], [("assistant", note), ("user", "And?")]),
        ([*references[:2], first.output[2], result], [("assistant", note), ("tool", "Sun")]),
        ([references[2], result], [("assistant", note), ("user", "Sun")]),
    ]:
        later = sdk.responses.create(input=[*opening, *items], max_output_tokens=1)
        messages = request_of(system, later)["messages"][1:]
        assert [(each["role"], each["content"]) for each in messages] == expected
    with pytest.raises(openai.BadRequestError, match="no call before it"):
        sdk.responses.create(input=[*opening, *references[:2], result])
    for id in (first.output[0].id, "nonsense", "msg_ä_0"):
        with pytest.raises(openai.NotFoundError, match=r"`store: false`.*`retention`"):
            sdk.responses.create(input=[{"type": "item_reference", "id": id}])


def test_hosted_tools_are_left_out(system, sdk):
    prompt = system.script(CALL).prompt
    beside = sdk.responses.create(input=prompt, tools=[*HOSTED, FUNCTION])
    alone = sdk.responses.input_tokens.count(input=prompt, tools=[FUNCTION])
    assert [tool.name for tool in beside.tools] == [beside.output[0].name] == ["weather"]
    assert beside.usage.input_tokens == alone.input_tokens


def test_a_namespace_and_a_custom_tool_go_there_and_back(system, sdk):
    text = '*** "a"\n\\ 🐱'
    said = [call_of("sky.weather", city="Oslo"), call_of("sky.patch", input=text)]
    opening = ask(system.script(*said).prompt)
    events = stream(system.gateway, "responses", {"input": opening, "tools": [FUNCTION, NAMESPACE]})
    first = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)[-1].response
    weather, patch = first.output
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "sky", "weather")
    assert (patch.type, patch.namespace, patch.name, patch.input) == (
        "custom_tool_call",
        "sky",
        "patch",
        text,
    )
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert deltas == list(text)

    results = [
        {"type": "function_call_output", "call_id": weather.call_id, "output": "Sun"},
        {
            "type": "custom_tool_call_output",
            "call_id": patch.call_id,
            "output": system.script("red").prompt,
        },
    ]
    second = sdk.responses.create(input=[*opening, *first.output, *results], tools=[NAMESPACE])
    calls = [call["function"] for call in request_of(system, second)["messages"][1]["tool_calls"]]
    assert [call["name"] for call in calls] == ["sky.weather", "sky.patch"]
    assert (json.loads(calls[1]["arguments"]), second.output_text) == ({"input": text}, "red")


def test_a_custom_tool_is_held_to_its_regex(sdk):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|no"}}
    choice = {"type": "custom", "name": "patch"}
    options = {"tools": [FUNCTION, tool], "tool_choice": choice, "parallel_tool_calls": False}
    (call,) = sdk.responses.create(input="Hi", **options).output
    assert re.fullmatch("[0-9]{3}|no", call.input)


def test_only_an_allowed_tool_is_called(system, sdk):
    prompt, time = system.script(CALL).prompt, {"type": "function", "name": "time"}

    def output(mode):
        choice = {"type": "allowed_tools", "mode": mode, "tools": [time, HOSTED[0]]}
        options = {"tools": [FUNCTION, time], "tool_choice": choice, "parallel_tool_calls": False}
        return sdk.responses.create(input=prompt, **options).output

    assert [item.name for item in output("required")] == ["time"]
    assert [item.type for item in output("auto")] == ["message"]


@needs_packages
@pytest.mark.parametrize("store", [True, False])
def test_vercels_ai_sdk_holds_three_turns_one_with_a_tool(system, tmp_path, store):
    source = """
        import { createOpenAI } from "@ai-sdk/openai";
        import { generateText, stepCountIs, streamText, tool } from "ai";
        import { z } from "zod";

        const model = createOpenAI({ baseURL: url, apiKey: "unused" })("tiny");
        const execute = async ({ city }) => (assert.equal(city, "Oslo"), result);
        const tools = { weather: tool({ inputSchema: z.object({ city: z.string() }), execute }) };
        const messages = [], texts = [], sizes = [], ids = [];
        for (const [turn, content] of prompts.entries()) {
          messages.push({ role: "user", content });
          const reply = await (turn < 2 ? streamText : generateText)({
            model, messages, tools, stopWhen: stepCountIs(3), maxRetries: 0,
            providerOptions: { openai: { store } },
            onError: ({ error }) => { throw error; },
          });
          texts.push(await reply.text);
          assert.equal(await reply.finishReason, "stop");
          for (const step of await reply.steps) sizes.push(step.usage.inputTokens);
          for (const step of await reply.steps) ids.push(step.response.id);
          messages.push(...(await reply.responseMessages));
        }
        assert.deepEqual(texts, ["Hello", "Sunny", "Bye"]);
        // The second prompt has the first reply in it, whether by reference or not.
        assert.equal(sizes[1] - sizes[0], "Hello_[user]_[assistant]".length + prompts[1].length);
        assert.equal(sizes.length, 4);

        // The chat goes on once the replies that it refers to are gone.
        for (const id of store ? ids : []) {
          assert.ok((await fetch(`${url}/responses/${id}`, { method: "DELETE" })).ok);
        }
        messages.push({ role: "user", content: again });
        const providerOptions = { openai: { store } };
        const last = await generateText({ model, messages, tools, providerOptions, maxRetries: 0 });
        assert.equal(last.text, "Still");
    """
    prompts = [system.script(said).prompt for said in ("<think>Hm</think>Hello", CALL, "Bye")]
    given = {"prompts": prompts, "result": system.script("Sunny").prompt, "store": store}
    given["again"] = system.script("Still").prompt
    run_node(tmp_path, source, url=f"{system.gateway.url}/v1", **given)
