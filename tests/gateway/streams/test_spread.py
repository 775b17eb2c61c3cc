"""Which cell gets a conversation."""

import math
from collections import Counter

import pytest

from tokenwire.bus.placement.prefixes import conversation_of
from tokenwire.bus.placement.workers import Load
from tokenwire.request import Request
from tokenwire_gateway.streams.cells.spread import in_order, most_tokens

TOPICS = [b"%d" % number for number in range(4000)]


def firsts(**slots):
    return [in_order(topic, {n: Load(s, 0) for n, s in slots.items()})[0] for topic in TOPICS]


def test_a_cell_gets_the_share_of_its_slots():
    counts = Counter(firsts(a=100, b=100, c=200))
    assert [counts[name] for name in "abc"] == pytest.approx([1000, 1000, 2000], rel=0.1)


def test_a_new_cell_takes_conversations_and_no_others_move():
    moved = {
        new for old, new in zip(firsts(a=1, b=1), firsts(c=1, b=1, a=1), strict=True) if old != new
    }
    assert moved == {"c"}


@pytest.mark.parametrize(
    ("own", "other", "stays"),
    [
        (30, 0, True),
        (40, 0, False),
        (127, 120, True),
        (128, 127, False),
        (150, 128, True),
        (170, 128, False),
    ],
)
def test_a_conversation_leaves_a_cell_that_is_full_or_much_busier(own, other, stays):
    home, away = in_order(b"chat", {"a": Load(128, 0), "b": Load(128, 0)})
    assert (in_order(b"chat", {home: Load(128, own), away: Load(128, other)})[0] == home) == stays


def test_the_turns_of_a_conversation_agree_and_a_system_prompt_is_none():
    def of(*texts):
        roles = ("system", "user", "assistant", "user")
        messages = [
            {"role": role, "content": text} for role, text in zip(roles, texts, strict=False)
        ]
        return conversation_of(Request(messages=messages))

    assert of("Be brief", "Hi") == of("Be brief", "Hi", "Hello", "And?") != of("Be brief", "Ho")


@pytest.mark.parametrize(
    ("fields", "least", "most"),
    [
        ({"prompt": "Hi"}, 2, 1024),
        ({"prompt": "Hi", "max_tokens": 5000}, 5002, 6024),
        ({"messages": [{"role": "user", "content": "語" * 2000}]}, 6000, 7024),
        ({"prompt": "Hi", "continue_from": {"id": "earlier"}}, math.inf, math.inf),
    ],
)
def test_a_request_is_given_room_for_a_token_in_each_byte(fields, least, most):
    assert least <= most_tokens(Request(**fields)) <= most
