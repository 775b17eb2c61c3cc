"""A field that OpenAI, vLLM or llama-server documents is honoured, refused by name, or harmless."""

import json
import re
from pathlib import Path

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from tests.support.http import CALL, CITY, TOOLS, ask, body_for
from tests.support.teams import mint, using
from tokenwire_gateway.api.openai.chat import ChatRequest
from tokenwire_gateway.api.openai.completions import CompletionRequest
from tokenwire_gateway.api.openai.foreign import UNSUPPORTED
from tokenwire_gateway.api.openai.responses.request import ResponseRequest

ROUTES = ["completions", "chat/completions", "responses"]
ROME = {"const": "Rome"}
GRAMMAR = 'root ::= "\\"Rome\\""'


def post(system, route, text="Hi", **fields):
    return system.gateway.http.post(f"/v1/{route}", json=body_for(route, text) | fields)


def text_of(answer):
    assert answer.status_code == 200, answer.text
    if "output" in answer.json():
        return answer.json()["output"][0]["content"][0]["text"]
    (choice,) = answer.json()["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


@pytest.mark.parametrize("route", ROUTES)
def test_every_spelling_of_a_constraint_is_enforced(system, route):
    values = {"json": ROME, "regex": '"Rome"', "choice": ['"Rome"'], "grammar": GRAMMAR}
    for fields in (
        {"json_schema": ROME},
        {"json_schema": json.dumps(ROME), "grammar": ""},
        {"json_schema": ROME, "response_format": {"type": "json_object"}},
        {"regex": '"Rome"'},
        {"grammar": GRAMMAR},
        {"response_format": {"type": "json_object", "schema": ROME}},
        {"response_format": {"type": "json_schema", "schema": ROME}},
        *({"structured_outputs": {name: value}} for name, value in values.items()),
        *({f"guided_{name}": value} for name, value in values.items()),
    ):
        assert text_of(post(system, route, **fields)) == '"Rome"', fields
    for fields in ({"structured_outputs": {"json_object": True}}, {"json_schema": {}}):
        said = system.script("Sure").prompt
        assert not text_of(post(system, route, said, max_tokens=2, **fields)).startswith("S")


def test_a_choice_is_taken_letter_for_letter(system):
    choice = "a.b (c|d)*\n[é]-\\$ #&~"
    assert text_of(post(system, "chat/completions", guided_choice=[choice])) == choice


@pytest.mark.parametrize("route", ROUTES)
def test_what_would_change_the_reply_is_refused_by_name(system, route):
    for fields, param in (
        ({"min_tokens": 5}, "min_tokens"),
        ({"stop_token_ids": [5]}, "stop_token_ids"),
        ({"skip_special_tokens": False}, "skip_special_tokens"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"mirostat": 2}, "mirostat"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"n_predict": 3, "max_tokens": 4}, "n_predict"),
        ({"regex": "a", "guided_json": CITY}, "guided_json"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"structured_outputs": {"json": {"type": "wine"}}}, "structured_outputs.json"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
    ):
        error = post(system, route, **fields).json()["error"]
        assert (error["code"], error["param"]) == ("invalid_request", param)
        assert error["message"].startswith(param)


@pytest.mark.parametrize("route", ROUTES)
def test_defaults_and_hints_change_nothing(system, route):
    plain = {"seed": 3, "max_tokens": 9}
    defaults = {"min_tokens": 0, "stop_token_ids": [], "skip_special_tokens": True, "mirostat": 0}
    defaults |= {"typical_p": 1.0, "repeat_penalty": 1, "repeat_last_n": 64, "priority": 0}
    defaults |= {"n_predict": -1, "cache_prompt": True, "dry_base": 1.75, "lora": []}
    odd = dict.fromkeys(["user", "safety_identifier", "service_tier", "prompt_cache_key"], 5)
    odd |= dict.fromkeys(["reasoning_effort", "reasoning", "verbosity", "max_tool_calls"], 0.5)
    if route != "responses":
        odd |= {"metadata": {"a": "b" * 20_000}, "store": "no", "prediction": 1}
    expected = text_of(post(system, route, **plain))
    assert text_of(post(system, route, **plain | defaults | odd)) == expected


def test_llama_servers_spellings(system):
    def choices(**fields):
        return post(system, "completions", temperature=0, **fields).json()["choices"]

    theirs = choices(repeat_penalty=9, n_predict=30, n_cmpl=2)
    assert (
        theirs == choices(repetition_penalty=9, max_tokens=30, n=2) != choices(max_tokens=30, n=2)
    )


def test_a_completion_has_16_tokens_unless_the_call_or_its_token_says_otherwise(teams):
    def length(credential="plain-key", **fields):
        body = {"model": "tiny", "prompt": teams.script("a" * 40).prompt, **fields}
        answer = teams.gateway.http.post("/v1/completions", json=body, headers=using(credential))
        return len(text_of(answer))

    assert (length(), length(n_predict=-1), length(n_predict=-1, max_tokens=3)) == (16, 40, 3)
    for claim in (8, 30):
        token = mint(teams.gateway, "plain-key", "ada", max_tokens=claim)
        assert (length(token), length(token, n_predict=-1)) == (claim, claim)


def test_a_last_assistant_message_goes_on_if_asked(system):
    def size(route, messages, **fields):
        field = "input" if route == "responses" else "messages"
        usage = post(system, route, max_tokens=1, **{field: messages}, **fields).json()["usage"]
        return usage["total_tokens"]

    begun = [*ask("Hi"), {"role": "assistant", "content": "Well"}]
    for route in ROUTES[1:]:
        fields = {"continue_final_message": True, "add_generation_prompt": False}
        assert size(route, begun, **fields) == size(route, ask("Hi")) + len("Well")
    refused = post(system, "chat/completions", add_generation_prompt=False)
    assert refused.json()["error"]["param"] == "add_generation_prompt"


def test_strict_is_passed_on_and_never_refused(system):
    said = system.script(CALL.replace("Oslo", "Bern")).prompt
    for strict, cities in ((True, {"Oslo", "Rome"}), ("yes", {"Bern"})):
        function = TOOLS[0]["function"] | {"strict": strict}
        options = {"parallel_tool_calls": False, "max_tokens": 200}
        chat = post(system, "chat/completions", said, tools=[{"function": function}], **options)
        response = post(
            system, "responses", said, tools=[{"type": "function", **function}], **options
        )
        calls = (
            chat.json()["choices"][0]["message"]["tool_calls"][0]["function"],
            response.json()["output"][0],
        )
        assert {json.loads(call["arguments"])["city"] for call in calls} <= cities


def test_allowed_tools_in_chat(system):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    answer = post(system, "chat/completions", system.script(CALL).prompt, **fields).json()
    assert [c["function"]["name"] for c in answer["choices"][0]["message"]["tool_calls"]] == [
        "time"
    ]


@pytest.mark.parametrize("route", ROUTES[1:])
def test_truncation_chat_and_metadata_reach_the_generation(system, route):
    old = [*ask("a" * 3000), {"role": "assistant", "content": "b"}]
    field = "input" if route == "responses" else "messages"
    fields = {field: [*old, *ask(system.script("red").prompt)], "truncation": "auto"}
    answer = post(system, route, chat="c1", metadata={"row": "7"}, **fields)
    assert text_of(answer) == "red"
    generation = system.gateway.generation(answer.json()["id"])
    assert (generation["chat"], generation["metadata"]) == ("c1", {"row": "7"})


def test_hints_are_passed_on():
    hints = {"prompt_cache_key": "k", "reasoning_effort": "low", "reasoning": {"effort": "low"}}
    for request in (
        ChatRequest(messages=ask("Hi"), **hints).chat_request(),
        ResponseRequest(**hints).chat_request(ask("Hi")),
    ):
        assert (request.prompt_cache_key, request.reasoning_effort) == ("k", "low")


def test_an_end_that_the_api_has_no_word_for_is_named_beside_it(system):
    fields = {"text": system.script("aaaa").prompt, "max_repetition_run": 2}
    for route in ROUTES[:2]:
        (choice,) = post(system, route, **fields).json()["choices"]
        assert (choice["finish_reason"], choice["native_finish_reason"]) == ("length", "repetition")
    details = post(system, "responses", **fields).json()["incomplete_details"]
    assert details == {"reason": "max_output_tokens", "native_finish_reason": "repetition"}


def test_the_manual_gives_the_fate_of_every_field():
    manual = (Path(__file__).parents[4] / "docs/openai.md").read_text()
    names = set(UNSUPPORTED)
    for call in (ChatRequest, CompletionRequest, ResponseRequest):
        names |= {*call.model_fields, *call.unsupported}
    for parameters in (
        completion_create_params.CompletionCreateParamsBase,
        chat_create_params.CompletionCreateParamsBase,
        response_create_params.ResponseCreateParamsBase,
    ):
        names |= set(parameters.__annotations__)
    assert names - set(re.findall(r"`(\w+)", manual)) == set()
