import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenwire_gateway.api.openai.responses.custom_input import CustomInput


def decode(arguments, size):
    custom = CustomInput()
    pieces = [custom.add(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    return "".join(pieces), custom.rest()


@given(st.text(), st.booleans(), st.integers(1, 7))
def test_any_text_in_any_pieces_comes_out_as_it_arrives(text, escaped, size):
    assert decode(json.dumps({"input": text}, ensure_ascii=escaped), size) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [('{"patch": 1}', ("", '{"patch": 1}')), ('{"input": "a\\ud800b"}', ("a", '\\ud800b"}'))],
)
def test_what_cannot_be_decoded_is_not_lost(arguments, expected):
    assert decode(arguments, 1) == expected
