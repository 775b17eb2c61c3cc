"""A message's content as parts: how it is read, stored and read again."""

from dataclasses import dataclass

import pytest

from tokenwire import content
from tokenwire.bus.lifecycle.requests import read, store
from tokenwire.content import Text
from tokenwire.errors import TokenwireError
from tokenwire.request import Request
from tokenwire.validation import validate


def asking(**fields):
    return validate(Request, {"messages": [{"role": "user", **fields}]})


def text(value, kind="text"):
    return {"type": kind, "text": value}


def stored(request):
    return store("tiny", {"key.id": request}, {}, 0).texts[0].decode()


@pytest.mark.parametrize(
    ("fields", "parts"),
    [
        ({"content": "a"}, (Text("a"),)),
        ({"content": [text("a"), text(""), text("b", "input_text")]}, (Text("a\n\nb"),)),
        ({"content": [{"type": "refusal", "refusal": "No"}]}, (Text("No"),)),
        ({"content": None, "refusal": "No"}, (Text("No"),)),
        ({"content": "a", "parts": [text("b")]}, (Text("a"),)),
        ({"content": ""}, ()),
        ({"content": []}, ()),
        ({}, ()),
    ],
)
def test_content_is_read_as_parts_and_stored_whole(fields, parts):
    request = asking(**fields)
    assert request.messages[0].parts == parts
    assert read(stored(request), None).messages[0].parts == parts


def test_text_is_stored_as_a_string():
    request = asking(content=[text("a"), text("b")])
    assert stored(request) == '{"messages":[{"role":"user","content":"a\\nb"}]}'


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (7, "input should be a valid string, got 7"),
        ([text(7)], "a text part needs a string as its text"),
        (["a"], "a part must be an object with a string as its type"),
        ([{"type": []}], "a part must be an object with a string as its type"),
    ],
)
def test_other_content_is_refused_by_name(given, reason):
    with pytest.raises(TokenwireError) as refusal:
        asking(content=given)
    assert refusal.value.message.startswith(f"messages.0.content: {reason}")


def test_a_new_kind_of_part_needs_only_a_class_and_a_reader(monkeypatch):
    @dataclass
    class Sound:
        name: str
        type: str = "sound"

        @property
        def text(self):
            return f"<{self.name}>"

    def with_sounds(part, from_a_caller, others=content._read_part):
        return Sound(part["name"]) if part["type"] == "sound" else others(part, from_a_caller)

    monkeypatch.setattr(content, "_read_part", with_sounds)
    request = asking(content=[text("a"), text("b"), {"type": "sound", "name": "bell"}, text("c")])
    (message,) = read(stored(request), None).messages
    assert message.parts == (Text("a\nb"), Sound("bell"), Text("c"))
    assert message.content == "a\nb<bell>c"
