"""What each dialect's conversation becomes, with no process."""

import asyncio

import pytest

from tokenwire.errors import TokenwireError
from tokenwire.request import Request
from tokenwire.validation import validate
from tokenwire_gateway.api.anthropic.request import MessageRequest
from tokenwire_gateway.api.openai.chat import ChatRequest
from tokenwire_gateway.api.openai.responses.items import as_messages
from tokenwire_gateway.api.openai.responses.request import ResponseRequest
from tokenwire_gateway.api.ui_chat.messages import UiMessage
from tokenwire_gateway.streams.digest import digest_of


def text(value, kind="text"):
    return {"type": kind, "text": value}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id, arguments="{}", name="f"):
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def result(id, content):
    return said("tool", content, tool_call_id=id)


def chat(body):
    return validate(ChatRequest, body).chat_request()


def anthropic(body):
    return validate(MessageRequest, body | {"max_tokens": 5}).chat_request()


def responses(body):
    asked = validate(ResponseRequest, body)
    return asked.chat_request(as_messages(asked.input))


def use_chat(body):
    bubbles = [validate(UiMessage, each) for each in body["messages"]]
    return validate(Request, {"messages": [m for each in bubbles for m in each.chat_messages()]})


def tool_part(id, **fields):
    return {"type": "tool-f", "toolCallId": id, "input": {}, **fields}


DOCUMENT = {"type": "document", "title": "T", "source": {"type": "text", "data": "d"}}
THOUGHT = {"type": "thinking", "thinking": "Hm"}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": "é"}}
FAILURE = {"type": "tool_result", "tool_use_id": "c", "content": "down", "is_error": True}
FUNCTION_CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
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


@pytest.mark.parametrize(
    ("dialect", "body", "place"),
    [
        (chat, {"messages": [said("user", [{"type": "image_url"}])]}, "messages.0.content"),
        (anthropic, {"messages": [said("user", [{"type": "image"}])]}, "messages.0.content"),
        (
            responses,
            {"input": [said("user", [{"type": "input_image"}])]},
            "input.0.message.content",
        ),
        (use_chat, {"messages": [{"role": "user", "parts": [{"type": "image"}]}]}, "parts.0"),
    ],
)
def test_a_part_that_is_no_text_is_refused_by_its_place_and_type(dialect, body, place):
    with pytest.raises(TokenwireError, match="image") as refusal:
        dialect(body)
    assert refusal.value.param == place
