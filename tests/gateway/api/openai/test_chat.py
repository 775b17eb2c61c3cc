import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.http import CALL, CITY, TOOLS, ask
from tests.support.wire import text_of


class Forecast(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]
    sunny: bool


def test_create_with_usage_and_logprobs(system, sdk):
    messages = ask("x" * 40 + system.script("red", "☕").prompt)
    sdk.chat.completions.create(model="tiny", messages=messages)
    answer = sdk.chat.completions.create(
        model="tiny", messages=messages, logprobs=True, top_logprobs=2
    )
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, answer.model) == ("red☕", "stop", "tiny")
    scores = choice.logprobs.content
    assert [score.token for score in scores[:2]] == ["red", "bytes:\\xe2"]
    assert b"".join(bytes(score.bytes) for score in scores).decode() == "red☕"
    assert [len(score.top_logprobs) for score in scores] == [2] * 4
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (71, 5, 76)
    assert usage.prompt_tokens_details.cached_tokens == 64


def test_the_same_seed_gives_the_same_text_on_every_route(sdk, wire):
    options = {"model": "tiny", "seed": -11, "top_p": 0.9, "frequency_penalty": 0.5}
    chat = options | {"messages": ask("Hello"), "max_tokens": 40}
    expected = text_of(wire.generate(**chat))
    assert len(expected) > 20
    assert sdk.chat.completions.create(**chat).choices[0].message.content == expected
    chunks = sdk.chat.completions.create(**chat, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    response = sdk.responses.create(input="Hello", max_output_tokens=40, extra_body=options)
    assert response.output_text == expected

    raw = options | {"prompt": "Hello", "max_tokens": 40}
    expected = text_of(wire.generate(**raw))
    assert sdk.completions.create(**raw).choices[0].text == expected
    assert (
        "".join(c.choices[0].text for c in sdk.completions.create(**raw, stream=True)) == expected
    )


def test_n_choices_differ_and_repeat(sdk):
    options = {"model": "tiny", "messages": ask("Hi"), "seed": 1, "max_completion_tokens": 9}
    options["extra_body"] = {"ignore_eos": True, "min_p": 0.001}
    whole = sdk.chat.completions.create(n=12, **options)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 12
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (21, 12 * 9)
    with sdk.chat.completions.stream(n=12, **options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices
    assert [choice.message.content for choice in streamed] == texts
    assert {choice.finish_reason for choice in streamed} == {"length"}
    assert sdk.chat.completions.create(**options).choices[0].message.content == texts[0]


def test_parse_sync_and_async(sdk, async_sdk):
    options = {"model": "tiny", "messages": ask("Weather?"), "response_format": Forecast, "seed": 2}

    async def main():
        async with async_sdk:
            parsed = await async_sdk.chat.completions.parse(**options)
            async with async_sdk.chat.completions.stream(**options) as stream:
                return parsed, await stream.get_final_completion()

    answers = [sdk.chat.completions.parse(**options), *asyncio.run(main())]
    forecasts = [answer.choices[0].message.parsed for answer in answers]
    assert isinstance(forecasts[0], Forecast)
    assert forecasts[0] == forecasts[1] == forecasts[2]


def test_a_tool_round_trip(system, sdk):
    messages = ask(system.script("Let me see.", CALL, "\n", CALL.replace("Oslo", "Rome")).prompt)
    chunks = list(
        sdk.chat.completions.create(model="tiny", messages=messages, tools=TOOLS, stream=True)
    )
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert "".join(d.function.arguments for d in deltas if d.index == 1) == '{"city": "Rome"}'
    assert len(deltas) > 20
    assert chunks[-1].choices[0].finish_reason == "tool_calls"

    (choice,) = sdk.chat.completions.create(model="tiny", messages=messages, tools=TOOLS).choices
    first, second = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert (first.function.name, first.function.arguments) == ("weather", '{"city": "Oslo"}')
    assert first.id != second.id
    # The next script plays only if the result that names it reaches the prompt.
    result = {"role": "tool", "tool_call_id": first.id, "content": system.script("Sunny").prompt}
    messages += [choice.message, result]
    with sdk.chat.completions.stream(model="tiny", messages=messages, tools=TOOLS[:0]) as stream:
        assert stream.get_final_completion().choices[0].message.content == "Sunny"


@pytest.mark.parametrize("seed", range(3))
def test_required_and_named_calls_fit_their_schemas(sdk, seed):
    options = {"model": "tiny", "messages": ask("Hi"), "tools": TOOLS, "seed": seed}
    allowed = {("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Rome"}'), ("time", "{}")}
    for choice, names in (("required", {"weather", "time"}), (TOOLS[0], {"weather"})):
        answer = sdk.chat.completions.create(
            tool_choice=choice, parallel_tool_calls=False, **options
        )
        (call,) = answer.choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) in allowed
        assert call.function.name in names
        assert answer.choices[0].message.content is None


def test_a_required_call_has_only_the_listed_arguments(sdk):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    answer = sdk.chat.completions.create(
        model="tiny", messages=ask("Hi"), tools=tools, tool_choice=tools[0], n=8, seed=0
    )
    assert {
        tuple(json.loads(c.message.tool_calls[0].function.arguments)) for c in answer.choices
    } == {("city",)}


def test_without_parallel_calls_the_reply_ends_after_one(system, sdk):
    messages = ask(system.script(CALL, CALL).prompt)
    (choice,) = sdk.chat.completions.create(
        model="tiny", messages=messages, tools=TOOLS, parallel_tool_calls=False
    ).choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


def test_with_tool_choice_none_a_call_stays_text(system, sdk):
    messages = ask(system.script(CALL).prompt)
    answer = sdk.chat.completions.create(
        model="tiny", messages=messages, tools=TOOLS, tool_choice="none"
    )
    assert (answer.choices[0].message.content, answer.choices[0].message.tool_calls) == (CALL, None)


def test_tools_beside_a_format_allow_a_call_or_the_format(system, sdk):
    for said, calls in ((CALL, 1), ('{"a": 1}', 0)):
        message = (
            sdk.chat.completions.create(
                model="tiny",
                messages=ask(system.script(said).prompt),
                tools=TOOLS,
                response_format={"type": "json_object"},
            )
            .choices[0]
            .message
        )
        assert len(message.tool_calls or []) == calls
        assert calls or json.loads(message.content) == {"a": 1}


def test_thinking_goes_to_reasoning_content(system, sdk):
    messages = ask(system.script("<think>\nHm. STOP</think>\n\nYes STOP no").prompt)
    message = (
        sdk.chat.completions.create(model="tiny", messages=messages, stop="STOP").choices[0].message
    )
    assert (message.reasoning_content, message.content) == ("Hm. STOP", "Yes ")


def test_an_earlier_refusal_is_part_of_the_prompt(sdk):
    def count(**fields):
        messages = [*ask("Hi"), {"role": "assistant", "content": None} | fields, *ask("Why?")]
        answer = sdk.chat.completions.create(model="tiny", messages=messages, max_tokens=1)
        return answer.usage.prompt_tokens

    assert count(refusal="I can't") == count(content="I can't") > count(refusal=None)


def test_nulls_and_unknown_fields_count_as_absent(system):
    optional = ["stop", "n", "stream", "stream_options", "tools", "tool_choice", "logprobs", "seed"]
    optional += [
        "response_format",
        "logit_bias",
        "max_tokens",
        "presence_penalty",
        "audio",
        "model",
    ]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": system.script("red").prompt}]
    messages = [
        {"role": "developer", "content": "Be brief.", "name": None, "mood": "good"},
        {"role": "assistant", "content": None, "tool_calls": None},
        {"role": "user", "content": parts, "name": "ann"},
    ]
    body = dict.fromkeys(optional) | {"messages": messages, "user": "u", "novelty": {"a": 1}}
    answer = system.gateway.http.post("/v1/chat/completions", json=body).json()
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": "red"}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"messages": ask([{"type": "image_url", "image_url": {"url": "x"}}])}, "image input"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options: not supported"),
        ({"functions": [{"name": "f"}]}, "functions: not supported"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "custom"),
        ({"tool_choice": "required"}, "tool_choice: needs a tool"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "needs the tool 'time'"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "wine"}}}}, "response_format: can't be compiled"),
        ({"n": 129}, "n: input should be less than or equal to 128, got 129"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "can't set chat_template"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_a_400_naming_it(sdk, options, named, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        sdk.chat.completions.create(
            **{"model": "tiny", "messages": ask("Hi")} | options, stream=stream
        )
    assert named in raised.value.body["message"]
    assert raised.value.type == "invalid_request_error"


def test_models(sdk):
    assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="choose from tiny"):
        sdk.chat.completions.create(model="gpt-9", messages=ask("Hi"))
