import asyncio
import json
import shutil
import signal
from itertools import groupby
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.cluster import wait_for
from tests.support.http import CALL, WEATHER, ask, payloads, stream

TOOLS = [{"type": "function", **WEATHER}]


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


def test_the_order_of_events(system):
    body = {"input": system.script("red", " blue").prompt, "background": True}
    events = stream(system.gateway, "responses", body)
    assert [event["sequence_number"] for event in events] == list(range(11))
    assert [kind.removeprefix("response.") for kind, _ in groupby(e["type"] for e in events)] == [
        *("created", "queued", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]


def test_every_event_fits_the_sdks_own_types(system):
    prompt = system.script("<think>Hm</think>Well", CALL).prompt
    events = stream(
        system.gateway, "responses", {"input": prompt, "tools": TOOLS, "top_logprobs": 1}
    )
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    final = [adapter.validate_python(event) for event in events][-1].response
    assert [item.type for item in final.output] == ["reasoning", "message", "function_call"]
    assert (final.output[0].content[0].text, final.output_text) == ("Hm", "Well")
    assert final.usage.output_tokens_details.reasoning_tokens == 2
    assert (
        Response.model_validate(system.other_gateway.http.get(f"/v1/responses/{final.id}").json())
        == final
    )


def test_a_background_response_is_resumed_and_cancelled_through_another_gateway(
    system, sdk, other_sdk
):
    script = system.script("a", endless=True)
    with sdk.responses.create(
        model="tiny", input=script.prompt, background=True, stream=True
    ) as events:
        seen = [next(events) for _ in range(8)]
    id = seen[0].response.id
    wait_for(lambda: script.computed > 150)  # long past the time when another would have paused
    assert other_sdk.responses.retrieve(id).status == "in_progress"
    rest = other_sdk.responses.retrieve(id, stream=True, starting_after=7)
    seen.append(next(rest))
    cancelled = other_sdk.responses.cancel(id)
    seen += rest
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    text = "".join(event.delta for event in seen if event.type == "response.output_text.delta")
    assert (cancelled.status, cancelled.output_text) == ("cancelled", text)
    assert text == "a" * cancelled.usage.output_tokens
    assert script.computed - len(text) in (0, 1)  # the next step runs while one is published
    assert seen[-1].response.status == sdk.responses.cancel(id).status == "cancelled"


def test_background_without_a_stream_and_the_helpers_sync_and_async(system, sdk, async_sdk):
    script = system.script("red", " blue", gated=True)
    queued = sdk.responses.create(model="tiny", input=script.prompt, background=True)
    assert queued.status == "queued"
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        sdk.responses.create(model="tiny", input="More", previous_response_id=queued.id)
    script.allow()
    with sdk.responses.stream(response_id=queued.id) as events:
        assert events.get_final_response().output_text == "red blue"
    assert sdk.responses.cancel(queued.id).status == "completed"

    async def main():
        async with async_sdk:
            async with async_sdk.responses.stream(
                response_id=queued.id, starting_after=5
            ) as events:
                deltas = [e.delta async for e in events if e.type == "response.output_text.delta"]
            parsed = await async_sdk.responses.parse(
                model="tiny", input="Well?", text_format=Verdict
            )
            return deltas, parsed.output_parsed

    deltas, verdict = asyncio.run(main())
    assert deltas == [" blue"]
    assert isinstance(verdict, Verdict)


def test_previous_response_id_carries_the_conversation_but_not_the_instructions(system, sdk):
    first = sdk.responses.create(
        model="tiny", input=system.script(CALL).prompt, tools=TOOLS, instructions="Be brief."
    )
    (call,) = first.output
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": system.script("Sunny").prompt,
    }
    chained = sdk.responses.create(model="tiny", input=[result], previous_response_id=first.id)
    opening = {"role": "user", "content": system.script().prompt}
    spelt_out = sdk.responses.create(model="tiny", input=[opening, call, result])
    assert chained.output_text == spelt_out.output_text == "Sunny"
    assert chained.usage.input_tokens == spelt_out.usage.input_tokens


def test_a_named_call(sdk):
    choice = {"type": "function", "name": "weather"}
    with sdk.responses.stream(model="tiny", input="Hi", tools=TOOLS, tool_choice=choice) as events:
        (call,) = events.get_final_response().output
    assert call.arguments in ('{"city": "Oslo"}', '{"city": "Rome"}')


def test_incomplete_failed_and_empty(system, sdk):
    cut = sdk.responses.create(model="tiny", input=system.script("abc").prompt, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == (
        "incomplete",
        "max_output_tokens",
        "ab",
    )
    failing = system.script("abc", fault="raise", fault_at=2)
    *before, error, last = stream(system.gateway, "responses", {"input": failing.prompt})
    assert (error["type"], error["sequence_number"]) == ("error", len(before))
    assert error["code"] == error["error"]["code"] == "engine_error"
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
    assert "engine_error" in last["response"]["error"]["message"]
    with sdk.responses.stream(model="tiny", input=system.script().prompt) as events:
        assert events.get_final_response().output[0].content[0].text == ""


def test_a_client_that_resumes_after_each_error_comes_to_the_failure(system, sdk):
    prompt, seen = system.script("abc", fault="raise", fault_at=2).prompt, []
    with pytest.raises(openai.APIError, match="the model failed"):
        seen += sdk.responses.create(input=prompt, background=True, stream=True)
    after = seen[-1].sequence_number
    (last,) = sdk.responses.retrieve(seen[0].response.id, stream=True, starting_after=after)
    assert (last.type, last.response.output_text) == ("response.failed", "ab")


def test_a_message_that_was_continued_is_one_message_in_the_next_turn(system, sdk):
    opening = ask(system.script(" then").prompt)
    begun = [*opening, {"role": "assistant", "content": "Well"}]
    first = sdk.responses.create(input=begun, extra_body={"continue_final_message": True})
    whole = [*opening, {"role": "assistant", "content": "Well then"}, *ask("More")]
    count = sdk.responses.input_tokens.count
    assert count(input="More", previous_response_id=first.id) == count(input=whole)


def test_a_call_cut_short_while_text_is_held_back(system):
    said = 'Sure\n<tool_call>{"name": "weather", "arguments": {"city": "🐱'
    body = {
        "input": system.script(said).prompt,
        "tools": TOOLS,
        "stop": "\nUser:",
        "max_output_tokens": len(said),
    }
    response = stream(system.gateway, "responses", body)[-1]["response"]
    assert response["output"][1]["arguments"] == '{"city": "\ufffd'


# What Open Responses requires of a response. The first may be null.
NULLABLE = {"completed_at", "incomplete_details", "previous_response_id", "instructions", "error"}
NULLABLE |= {"reasoning", "usage", "max_output_tokens", "max_tool_calls", "safety_identifier"}
NULLABLE |= {"prompt_cache_key"}
NOT_NULL = {"id", "object", "created_at", "status", "model", "output", "tools", "tool_choice"}
NOT_NULL |= {"truncation", "parallel_tool_calls", "text", "top_p", "presence_penalty", "store"}
NOT_NULL |= {"frequency_penalty", "top_logprobs", "temperature", "background", "service_tier"}
NOT_NULL |= {"metadata"}


def test_every_response_object_has_what_open_responses_requires(system):
    form = {"type": "json_schema", "name": "a", "schema": {"const": 1}}
    body = {"input": system.script(CALL).prompt, "tools": TOOLS, "text": {"format": form}}
    body |= {"background": True, "reasoning": {"effort": "minimal"}, "top_p": 0.5}
    responses = [
        e["response"] for e in stream(system.gateway, "responses", body) if "response" in e
    ]
    assert [each["completed_at"] is None for each in responses] == [True, True, True, False]
    for response in responses:
        assert set(response) >= NULLABLE | NOT_NULL
        assert [name for name in NOT_NULL if response[name] is None] == []
        assert set(response["tools"][0]) == {"type", "name", "description", "parameters", "strict"}
        assert response["text"]["format"] == form | {"description": None, "strict": True}
        assert response["reasoning"] == {"effort": "low", "summary": None}
        assert (response["temperature"], response["top_p"]) == (1, 0.5)


def test_a_header_chooses_open_responses_where_the_sdk_differs(system):
    http, headers = system.gateway.http, {"OpenResponses-Version": "latest"}
    body = {"input": system.script("<think>H</think>a").prompt, "stream": True}
    answer = http.post("/v1/responses", json=body, headers=headers)
    *events, last = payloads(answer.text.split("\n"))
    thinking = [event["type"] for event in events if "reasoning" in event["type"]]
    assert (thinking, last) == (["response.reasoning.delta", "response.reasoning.done"], "[DONE]")
    path = f"/v1/responses/{events[0]['response']['id']}?stream=true"
    assert payloads(system.other_gateway.http.get(path).text.split("\n")) == [*events, last]

    form = {"type": "json_schema", "name": "a", "schema": {"const": 1}}
    body = {"input": "Hi", "text": {"format": form}}
    response = http.post("/v1/responses", json=body, headers=headers).json()
    assert response["text"]["format"]["schema"] is None
    assert response["output"][0]["content"][0]["text"] == "1"


def test_temperature_and_top_p_are_those_that_the_model_sampled_with(cluster, tmp_path):
    model = shutil.copytree(cluster.model, tmp_path / "model")
    config = model / "generation_config.json"
    defaults = {"do_sample": True, "temperature": 0.6, "top_p": 0.8}
    config.write_text(json.dumps(json.loads(config.read_text()) | defaults))
    cluster.add_worker(model=str(model))
    events = stream(cluster.add_gateway(), "responses", {"input": "Hi", "max_output_tokens": 1})
    responses = [event["response"] for event in events if "response" in event]
    assert [(each["temperature"], each["top_p"]) for each in responses] == [(0.6, 0.8)] * 3


def test_thinking_is_streamed_as_a_summary_if_one_is_asked_for(system, sdk):
    prompt = system.script("<think>Hm</think>Well").prompt
    with sdk.responses.stream(model="tiny", input=prompt, reasoning={"summary": "auto"}) as events:
        deltas = [e.delta for e in events if e.type == "response.reasoning_summary_text.delta"]
        thought = events.get_final_response().output[0]
    assert "".join(deltas) == thought.summary[0].text == thought.content[0].text == "Hm"


def test_input_tokens_are_counted_exactly_and_nothing_is_computed(system, sdk):
    script = system.script("red")
    first = sdk.responses.create(input=system.script("blue").prompt)
    call = {"input": script.prompt, "instructions": "Be brief.", "previous_response_id": first.id}
    count = sdk.responses.input_tokens.count(**call, tools=TOOLS)
    assert (count.object, script.entered) == ("response.input_tokens", 0)
    assert count.input_tokens == sdk.responses.create(**call, tools=TOOLS).usage.input_tokens


def test_delete_stops_and_erases(system, sdk, other_sdk):
    script = system.script("a", endless=True)
    id = sdk.responses.create(input=script.prompt, background=True).id
    wait_for(lambda: script.computed)
    other_sdk.responses.delete(id)
    system.wait_until_idle()
    assert script.computed < 2000
    for act in (sdk.responses.retrieve, sdk.responses.delete):
        with pytest.raises(openai.NotFoundError):
            act(id)


@pytest.mark.parametrize("store", [True, False])
def test_a_retry_under_an_idempotency_key_gets_the_same_reply(system, sdk, other_sdk, store):
    script = system.script("red")
    call = {"input": script.prompt, "store": store}
    key = {"extra_headers": {"Idempotency-Key": script.prompt}}
    first = sdk.responses.create(**call, **key)
    again = other_sdk.responses.create(**call, **key)
    assert (again.id, again.output, script.computed) == (first.id, first.output, 2)
    for id in (first.id, sdk.responses.create(**call).id):
        assert system.gateway.http.get(f"/v1/generations/{id}").is_success == store


@pytest.mark.parametrize("background", [False, True])
def test_a_gateway_that_gives_up_ends_the_stream_with_a_numbered_error(system, background):
    gateway, script = system.add_gateway(drain_timeout=0.1), system.script("ab", gated=True)
    body = {"input": script.prompt, "stream": True, "background": background}
    script.allow(1)
    with gateway.http.stream("POST", "/v1/responses", json=body) as answer:
        events = (event for line in answer.iter_lines() for event in payloads([line]))
        last = next(event for event in events if "delta" in event)
        gateway.signal(signal.SIGTERM)
        (error,) = events
    gateway.kill()
    assert (error["type"], error["error"]["code"]) == ("error", "unavailable")
    # A background response goes on, so its error takes no number that a real event will have.
    assert error["sequence_number"] == last["sequence_number"] + (0 if background else 1)


def test_a_retried_background_response_is_given_as_it_stands(system, sdk):
    prompt = system.script("red").prompt
    call = {"input": prompt, "background": True, "extra_headers": {"Idempotency-Key": prompt}}
    first = sdk.responses.create(**call)
    wait_for(lambda: sdk.responses.retrieve(first.id).status == "completed")
    again = sdk.responses.create(**call)
    assert (first.status, first.model) == ("queued", "tiny")
    assert (again.id, again.output_text) == (first.id, "red")


def test_refusals(sdk):
    unstored = sdk.responses.create(model="tiny", input="Hi", max_output_tokens=1, store=False)
    for id in (unstored.id, "resp_none"):
        with pytest.raises(openai.NotFoundError):
            sdk.responses.retrieve(id)
    for options, named in (
        ({"tools": [{"type": "telepathy"}]}, "telepathy"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom", "name": "f"}}, "needs the tool 'f'"),
        ({"input": [{"type": "compaction", "id": "x"}]}, "compaction"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0"),
        ({"conversation": "c"}, "conversation: not supported"),
    ):
        with pytest.raises(openai.BadRequestError, match=named):
            sdk.responses.create(**{"model": "tiny", "input": "Hi"} | options)
