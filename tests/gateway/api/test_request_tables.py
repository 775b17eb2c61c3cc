"""What each dialect's conversation becomes, with no process."""

import asyncio

import pytest

from tests.support.conversations import (
    FUNCTION_CALL,
    TOOL_USE,
    anthropic,
    call,
    chat,
    responses,
    result,
    said,
    text,
    tool_part,
    use_chat,
)
from tokenwire.errors import TokenwireError
from tokenwire_gateway.streams.digest import digest_of

DOCUMENT = {"type": "document", "title": "T", "source": {"type": "text", "data": "d"}}
THOUGHT = {"type": "thinking", "thinking": "Hm"}
FAILURE = {"type": "tool_result", "tool_use_id": "c", "content": "down", "is_error": True}
STEPS = [
    text("Hm", "reasoning"),
    tool_part("c", state="output-available", output={"°C": 3}),
    tool_part("unanswered", state="input-available"),
    {"type": "step-start"},
    text("Co"),
    {"type": "data-chart", "data": [1]},
    text("ld."),
]

# The dialect, its body, the messages, and the start of the digest that ef94408 stored for the call.
CONVERSATIONS = [
    (
        chat,
        {
            "messages": [
                said("user", [text("a"), text("b")]),
                said("assistant", None, reasoning="Hm"),
            ]
        },
        [said("user", "a\nb"), {"role": "assistant", "reasoning_content": "Hm"}],
        "0085c20347c812a3",
    ),
    (
        anthropic,
        {
            "system": [
                text("x-anthropic-billing-header: 1\nBe kind."),
                text(""),
                text("Be brief."),
            ],
            "messages": [said("user", "a"), said("user", [DOCUMENT])],
        },
        [said("system", "Be kind.\nBe brief."), said("user", "a\nT\nd")],
        "467a07f18c9f8e7c",
    ),
    (
        anthropic,
        {
            "messages": [
                said("assistant", [THOUGHT, TOOL_USE]),
                said("user", [text("a"), FAILURE]),
            ],
            "tools": [{"name": "f", "input_schema": {"type": "object"}}],
            "tool_choice": {"type": "tool", "name": "f"},
        },
        [
            said("assistant", "", reasoning_content="Hm", tool_calls=[call("c", '{"a": "é"}')]),
            result("c", "Error: down"),
            said("user", "a"),
        ],
        "9661434cadb865c1",
    ),
    (
        responses,
        {"instructions": "Be kind.", "input": "a"},
        [said("system", "Be kind."), said("user", "a")],
        "f9e85a7f3b68c4b6",
    ),
    (
        responses,
        {
            "input": [
                {"type": "reasoning", "summary": [text("H"), text("m")]},
                said("assistant", "Let "),
                FUNCTION_CALL | {"namespace": "n"},
                said("assistant", [text("me", "output_text"), text("see", "output_text")]),
                {"type": "function_call_output", "call_id": "c", "output": []},
            ]
        },
        [
            said(
                "assistant",
                "Let me\nsee",
                reasoning_content="H\nm",
                tool_calls=[call("c", name="n.f")],
            ),
            result("c", ""),
        ],
        "fbbd83dc10afe895",
    ),
    (
        use_chat,
        {
            "messages": [
                {"role": "user", "parts": [text("a"), text(""), text("b")]},
                {"role": "assistant", "parts": STEPS},
            ]
        },
        [
            said("user", "a\nb"),
            said("assistant", "", reasoning_content="Hm", tool_calls=[call("c")]),
            result("c", '{"°C":3}'),
            said("assistant", "Cold."),
        ],
        "fb763a7289f91d2e",
    ),
]


@pytest.mark.parametrize(("dialect", "body", "messages", "digest"), CONVERSATIONS)
def test_a_conversation_becomes_messages_and_keeps_its_digest(dialect, body, messages, digest):
    request = dialect(body)
    assert request.model_dump(exclude_unset=True)["messages"] == messages
    assert asyncio.run(digest_of([request]))[:16] == digest


def shown(request):
    return [(each.role, each.reasoning_content, each.content) for each in request.messages]


def test_a_system_message_is_cleared_and_sets_the_effort_as_anthropics_types_say():
    once = said("system", "Hurry.", clear_at="next_user_message")
    effort = {"role": "system", "output_config": {"effort": "low"}}
    messages = [said("user", "a"), once, effort]
    request = anthropic({"messages": messages, "output_config": {"effort": "max"}})
    assert shown(request) == [("user", None, "a"), ("system", None, "Hurry.")]
    assert request.reasoning_effort == "low"
    later = anthropic({"messages": [*messages, said("assistant", "b"), said("user", "c")]})
    assert [each.content for each in later.messages] == ["a", "b", "c"]
    with pytest.raises(TokenwireError, match="only a system message may have clear_at"):
        anthropic({"messages": [said("user", "a", clear_at="never")]})


def test_a_failed_result_is_marked_as_an_error():
    failed = FAILURE | {"is_error": None, "status": "failed"}
    assert shown(anthropic({"messages": [said("user", [failed])]})) == [
        ("tool", None, "Error: down")
    ]


def test_a_conversation_may_change_the_tools_and_the_effort():
    def tool(name):
        return {"name": name, "input_schema": {"type": "object"}}

    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("g")}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
    messages = [said("user", "a"), said("system", [added, removed])]
    request = anthropic({"messages": messages, "tools": [tool("e"), tool("f")]})
    assert [each.name for each in request.callable_tools] == ["e", "g"]
    more = {"type": "additional_tools", "tools": [{"type": "function", "name": "g"}]}
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    request = responses({"input": [more, said("user", "a"), update]})
    assert (request.callable_tools[0].name, request.reasoning_effort) == ("g", "low")
    update["tools"] = {"remove": [{"type": "function", "name": "g"}]}
    assert responses({"input": [more, said("user", "a"), update]}).tools == []


def test_a_message_that_is_continued_again_and_again_stays_one():
    step = {"type": "step-start"}
    parts = [
        step,
        text("H", "reasoning"),
        step,
        text("m", "reasoning"),
        text("Co"),
        step,
        text("ld"),
    ]
    for length, expected in ((2, ("H", "")), (7, ("Hm", "Cold"))):
        bubbles = [{"role": "assistant", "parts": parts[:length]}]
        request = use_chat({"messages": bubbles, "continue_final_message": True})
        assert shown(request) == [("assistant", *expected)]
    thought = {"type": "reasoning", "summary": [text("H")]}
    request = responses({"input": [said("user", "a"), thought], "continue_final_message": True})
    assert shown(request)[1:] == [("assistant", "H", "")]


def test_a_users_message_between_two_steps_is_the_users():
    steering = {"type": "steering-message", "id": "s", "parts": [text("b")]}
    request = use_chat({"messages": [{"role": "assistant", "parts": [text("a"), steering]}]})
    assert shown(request) == [("assistant", None, "a"), ("user", None, "b")]


def test_a_message_cannot_be_both_continued_and_followed_by_a_new_one():
    both = {"add_generation_prompt": True, "continue_final_message": True}
    with pytest.raises(TokenwireError, match="add_generation_prompt: must be false"):
        chat({"messages": [said("assistant", "a")]} | both)


@pytest.mark.parametrize(
    "name", ["thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens"]
)
def test_the_thinking_budget_has_other_servers_names(name):
    messages = [said("user", "a")]
    for given, budget in ((4, 4), (0, 0), (-1, None)):
        assert chat({"messages": messages, name: given}).thinking_budget == budget
        assert responses({"input": messages, name: given}).thinking_budget == budget
    with pytest.raises(TokenwireError, match=f"{name}: differs from thinking_budget"):
        chat({"messages": messages, name: 4, "thinking_budget": 5})


def test_the_thinking_budget_has_anthropics_name():
    thinking = {"type": "enabled", "budget_tokens": 4, "display": "updates"}
    assert anthropic({"messages": [said("user", "a")], "thinking": thinking}).thinking_budget == 4


def test_a_seed_of_minus_one_is_none_as_llama_servers_clients_mean_it():
    assert [chat({"messages": [said("user", "a")], "seed": n}).seed for n in (-1, -2)] == [None, -2]


def test_a_tools_examples_reach_the_model():
    tool = {"name": "f", "input_schema": {}, "description": "Adds.", "input_examples": [{"a": 1}]}
    (function,) = anthropic({"messages": [said("user", "a")], "tools": [tool]}).callable_tools
    assert function.description == 'Adds.\nExamples of its input: [{"a":1}]'
