"""No part of a history ends a chat: each dialect's translation, and then the rule."""

import asyncio
import collections.abc
import re
from io import BytesIO
from typing import Annotated, Literal, Required, Union, get_args, get_origin

import PIL.Image
import pytest
from anthropic.types import beta
from anthropic.types.beta import beta_tool_result_block_param
from openai.types import chat as chat_types
from openai.types import responses as response_types
from typing_extensions import get_type_hints, is_typeddict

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
from tests.support.node import PACKAGES
from tests.support.pictures_sent import blank_png, data_url, encoded, image_part, picture
from tokenwire import limits
from tokenwire.bus.lifecycle.requests import read
from tokenwire.content import Image, Text
from tokenwire.errors import TokenwireError
from tokenwire_gateway.streams.readable import readable

PNG = picture()
ASKED, ANSWERED = said("user", "Well?"), said("assistant", "So.")


def as_read(request, sees=False):
    """Its messages, which a worker must be able to read back."""
    (request,) = asyncio.run(readable([request], "tiny", sees))
    assert read(request.model_dump_json(exclude_defaults=True), None).messages == request.messages
    return request.messages


def prompt(request):
    return "|".join(message.content for message in as_read(request))


def bubble(role, *parts):
    return {"role": role, "parts": list(parts)}


def history(dialect, *parts, then=()):
    """A request in which the user has sent these parts."""
    if dialect is use_chat:
        later = [bubble(each["role"], text(each["content"])) for each in then]
        return dialect({"messages": [bubble("user", *parts), *later]})
    field = "input" if dialect is responses else "messages"
    return dialect({field: [said("user", list(parts)), *then]})


def tool_output(dialect, *parts):
    """A request that ends in a tool's result with these parts."""
    parts = list(parts)
    if dialect is chat:
        return chat(
            {"messages": [said("assistant", "", tool_calls=[call("c")]), result("c", parts)]}
        )
    if dialect is responses:
        output = {"type": "function_call_output", "call_id": "c", "output": parts}
        return responses({"input": [FUNCTION_CALL, output]})
    if dialect is anthropic:
        block = {"type": "tool_result", "tool_use_id": "c", "content": parts}
        return anthropic({"messages": [said("assistant", [TOOL_USE]), said("user", [block])]})
    done = tool_part("c", state="output-available", output={"content": parts})
    return use_chat({"messages": [bubble("assistant", done)]})


def samples(hint, depth=0):
    """Values of an SDK's type: one for each member of a union, also within required fields."""
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Required, Annotated):
        return samples(members[0], depth)
    if origin is Union:
        return [value for member in members for value in samples(member, depth)]
    if origin is Literal:
        return [members[0]]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [[value] for value in samples(members[0], depth)]
    if is_typeddict(hint):
        hints = get_type_hints(hint, include_extras=True)
        wanted = {
            name: samples(each, depth + 1) if depth < 5 else []
            for name, each in hints.items()
            if get_origin(each) is Required or name in ("type", "call_id", "content")
        }
        first = {name: values[0] for name, values in wanted.items() if values}
        return [first] + [
            first | {k: value} for k, values in wanted.items() for value in values[1:]
        ]
    plain = {str: "c", int: 1, float: 1.0, bool: True, object: {}, dict: {}}
    return [plain[origin or hint]] if (origin or hint) in plain else []


def test_every_block_of_anthropics_sdk_may_be_in_a_history():
    blocks = samples(beta.BetaContentBlockParam)
    assert len({block["type"] for block in blocks}) >= 24
    for block in blocks:
        role = "assistant" if block["type"].endswith(("thinking", "tool_use")) else "user"
        messages = [ASKED, said("assistant", [TOOL_USE]), said(role, [block]), ANSWERED, ASKED]
        assert as_read(anthropic({"messages": messages}))[-1].content == "Well?", block
    for block in samples(beta_tool_result_block_param.Content):
        assert as_read(tool_output(anthropic, block))[-1].content, block


def test_every_item_of_openais_sdk_may_be_in_a_history():
    items = samples(response_types.ResponseInputItemParam)
    assert len({item.get("type") for item in items}) >= 38
    for item in items:
        request = responses({"input": [ASKED, FUNCTION_CALL, item, ANSWERED, ASKED]})
        assert as_read(request)[-1].content == "Well?", item


def test_every_chat_message_of_openais_sdk_may_be_in_a_history():
    assistant = get_type_hints(chat_types.ChatCompletionAssistantMessageParam)
    messages = samples(chat_types.ChatCompletionMessageParam) + [
        {"role": "assistant", name: value}
        for name in assistant
        for value in samples(assistant[name])
    ]
    assert {"audio", "function_call", "tool_calls"} < {name for each in messages for name in each}
    for message in messages:
        assert as_read(chat({"messages": [message, ANSWERED, ASKED]}))[-1].content == "Well?"


@pytest.mark.needs("npm packages")
def test_every_part_of_the_ai_sdk_may_be_in_a_history():
    source = (PACKAGES / "ai/src/ui/ui-messages.ts").read_text()
    kinds = {a or f"{b}-f" for a, b in re.findall(r"type: (?:'([\w-]+)'|`(\w+)-)", source)}
    assert {"file", "reasoning-file", "tool-f", "source-url"} < kinds
    for kind in kinds:
        part = {"type": kind, "text": "a", "toolCallId": "c", "toolName": "f", "url": "x"}
        for role in ("user", "assistant"):
            request = use_chat({"messages": [bubble(role, part), bubble("user", text("Well?"))]})
            assert as_read(request)[-1].content == "Well?"


def base64_block(kind, data, media_type):
    source = {"type": "base64", "media_type": media_type, "data": encoded(data)}
    return {"type": kind, "source": source}


def file_part(data, media_type):
    return {"type": "file", "mediaType": media_type, "url": data_url(data, media_type)}


# Each dialect's image, and the place of the second part of its first message.
IMAGES = [
    (chat, image_part(PNG), "messages.0.content.1"),
    (responses, {"type": "input_image", "image_url": data_url(PNG)}, "input.0.content.1"),
    (anthropic, base64_block("image", PNG, "image/png"), "messages.0.content.1"),
    (use_chat, file_part(PNG, "image/png"), "messages.0.parts.1"),
]
UNSEEN = "[Left out: an image, which this model can't see.]"


@pytest.mark.parametrize(("dialect", "image", "place"), IMAGES)
def test_an_image_is_seen_noted_or_refused_by_its_place(dialect, image, place):
    (message,) = as_read(history(dialect, text("a"), image, text("b")), sees=True)
    assert [part.text or part.data for part in message.parts] == ["a", PNG, "b"]
    with pytest.raises(TokenwireError) as refusal:
        as_read(history(dialect, text("a"), image))
    assert refusal.value.message == f"{place}: tiny does not support image input."
    assert refusal.value.param == place
    answered = history(dialect, text("a"), image, then=[ANSWERED, ASKED])
    assert prompt(answered) == f"a\n{UNSEEN}|So.|Well?"
    # A page keeps the message that was refused, and its user writes another.
    assert UNSEEN in prompt(history(dialect, image, then=[ASKED]))
    if dialect is use_chat:
        image = {"type": "image", "mimeType": "image/png", "data": encoded(PNG)}
    assert as_read(tool_output(dialect, image))[-1].content == UNSEEN
    assert as_read(tool_output(dialect, image), sees=True)[-1].parts[0].data == PNG


PLAIN = data_url("née".encode(), "text/plain")
FOUND = {"type": "search_result", "title": "T", "source": "s", "content": [text("née")]}


@pytest.mark.parametrize(
    ("dialect", "part", "expected"),
    [
        (chat, {"type": "file", "file": {"file_data": PLAIN, "filename": "a"}}, "a\nnée"),
        (chat, {"type": "file", "file": {"file_data": "e30", "filename": "a.json"}}, "a.json\n{}"),
        (responses, {"type": "input_file", "file_data": "data:text/csv,a%2Cb"}, "a,b"),
        (responses, {"type": "input_file", "file_data": "data:text/x;charset=ISO-8859-1,%E9"}, "é"),
        (responses, {"type": "input_file", "file_data": "data:text/x;base64,Pz8_\nfn5-"}, "???~~~"),
        (use_chat, file_part("née".encode(), "text/plain"), "née"),
        (anthropic, FOUND, "T\ns\nnée"),
        (anthropic, {"type": "document", "source": {"type": "content", "content": "née"}}, "née"),
        (anthropic, {"type": "tool_reference", "tool_name": "t"}, "The tool t can be called."),
        *[(each, text("rope \ud83e"), "rope \ufffd") for each, _, _ in IMAGES],
    ],
)
def test_what_is_text_is_read(dialect, part, expected):
    assert prompt(history(dialect, part)) == expected


def large_jpeg():
    PIL.Image.new("L", (5000, 4000)).save(file := BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        *[(image_part(picture(each)[:-40]), "damaged") for each in ("PNG", "JPEG", "WEBP", "GIF")],
        (image_part(PNG[:99] + b"flipped" + PNG[106:]), "damaged"),
        (image_part(blank_png(7000, 7000)[:-40]), "damaged"),
        (image_part(large_jpeg()[:-40]), "damaged"),
        (image_part(b"only text"), "no PNG, JPEG, WebP or GIF"),
        (image_part(picture("BMP")), "no PNG, JPEG, WebP or GIF"),
        *[(image_part(blank_png(n, n)), "over 64 megapixels") for n in (8001, 12_000, 14_000)],
        ({"type": "image_url", "image_url": "data:image/png;base64,é"}, "not valid base64"),
        ({"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}, "by a URL"),
        ({"type": "file", "file": {"file_data": "data:application/pdf;base64,AA=="}}, "pdf"),
        ({"type": "file", "file": {"file_data": "Hi, you", "filename": "a.txt"}}, "not valid base"),
        ({"type": "input_audio"}, "'input_audio'"),
        ({"type": "stored_image", "digest": "0" * 64}, "'stored_image'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_what_no_model_reads_is_refused_only_when_new(part, reason):
    with pytest.raises(TokenwireError, match=f"messages.0.content.0: tiny can't read .*{reason}"):
        as_read(history(chat, part), sees=True)
    (note,) = as_read(history(chat, part, then=[ANSWERED, ASKED]), sees=True)[0].parts
    assert isinstance(note, Text)
    assert reason in note.text


def test_a_sound_picture_of_any_format_passes_whatever_it_is_called():
    files = [*map(picture, ("JPEG", "WEBP", "GIF")), large_jpeg(), blank_png(8000, 8000)]
    (message,) = as_read(history(chat, *map(image_part, files)), sees=True)
    assert [part.data for part in message.parts] == files


def test_past_the_limit_the_oldest_images_become_notes():
    files = [picture(size=(2, 2), seed=seed) for seed in range(limits.IMAGES + 2)]
    note, *kept = as_read(history(chat, *map(image_part, files)), sees=True)[0].parts
    assert note.text.count("an image before the last 100") == 2
    assert [part.data for part in kept if isinstance(part, Image)] == files[2:]


def test_a_document_that_a_tool_has_read_is_noted_beside_its_result():
    blocks = [{"type": "tool_result", "tool_use_id": "c", "content": "read"}]
    blocks.append(base64_block("document", b"%PDF", "application/pdf"))
    request = anthropic({"messages": [said("assistant", [TOOL_USE]), said("user", blocks)]})
    assert prompt(request) == "|read|[Left out: a file of type application/pdf.]"


def test_items_that_only_openai_runs_are_skipped_or_noted():
    shell = {"type": "local_shell_call", "call_id": "c"}
    output = {"type": "function_call_output", "call_id": "c", "output": "done"}
    items = [ASKED, {"type": "web_search_call"}, ANSWERED, shell, output]
    noted = "Well?|So.\n[Left out: an item of type 'local_shell_call'.]|done"
    assert prompt(responses({"input": items})) == noted
    with pytest.raises(TokenwireError, match=r"input.1: tiny can't read .*'compaction_trigger'"):
        prompt(responses({"input": [ASKED, {"type": "compaction_trigger"}]}))
    with pytest.raises(TokenwireError, match=r"input.1.call_id: .* 'c'"):
        responses({"input": [ASKED, output]})
