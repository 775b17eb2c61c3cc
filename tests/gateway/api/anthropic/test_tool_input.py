import json

from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json

from tokenwire_gateway.api.anthropic.tool_input import ToolInput

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)  # fmt: skip


@given(st.dictionaries(st.text(), VALUES, max_size=3), st.booleans(), st.integers(1, 5))
def test_any_object_in_any_pieces_arrives_whole_and_parses_after_each(value, escaped, size):
    text, tool, sent = " " + json.dumps(value, ensure_ascii=escaped), ToolInput("f"), ""
    for start in range(0, len(text), size):
        if piece := tool.add(text[start : start + size]):
            sent += piece
            assert isinstance(from_json(sent, allow_partial=True), dict)
    assert json.loads(sent + tool.take()) == tool.value(cut_short=False) == value


def test_the_bytes_parsed_grow_only_as_the_input_does():
    def parsed_bytes(length):
        tool, sent, total = ToolInput("f"), 0, 0
        for piece in ['{"a": "', *["word"] * length]:
            if more := tool.add(piece):
                sent += len(more)
                total += sent
        return total

    assert parsed_bytes(40_000) < 4.2 * parsed_bytes(10_000)
