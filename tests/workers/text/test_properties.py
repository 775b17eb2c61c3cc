"""Any split gives the same result, no text is lost, and the work is linear."""

import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.families import FAMILIES, each_form, pipeline_for, prepare, read, summary
from tests.support.http import CALL, TOOLS, ask
from tests.support.models import byte_tokenizer
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire_workers.text.format_choice import named
from tokenwire_workers.text.forms import FIRST_RELEASE
from tokenwire_workers.text.parsing.cursor import Cursor
from tokenwire_workers.text.parsing.form_parser import FormParser
from tokenwire_workers.text.stop_strings import StopFilter

NAMES = ["hermes,think", "llama", "qwen-xml,think", "glm,think", "mistral-list"]
NAMES += ["mistral,mistral-think", "gemma,gemma-thought", "harmony,harmony-analysis"]
each_format = pytest.mark.parametrize("format", [named(n, FIRST_RELEASE) for n in NAMES], ids=NAMES)
SCHEMAS = {"f": {"properties": {"s": {"type": "string"}, "o": {"type": "object"}}}}
CUTS = st.lists(st.integers(0, 300), max_size=40)
TEXT = st.text(' \n"\\<>[]{}|,:/aé日', max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=6,
)


def cut(text, cuts):
    return [text[a:b] for a, b in itertools.pairwise(sorted({0, *cuts, len(text)}))]


def parse(format, pieces):
    parser, deltas = FormParser(format, SCHEMAS), []
    for piece in pieces:
        deltas.append(parser.add(piece))
        parser.ending_with("", final=False)
    return summary(delta.fields() for delta in [*deltas, parser.ending_with("", final=True)])


def soup(format):
    """Replies that are made of the format's own pieces, whole and broken, in any order."""
    call, thinking = format.calls.write([("f", {"s": "a", "o": {"x": [1]}})]), format.thinking
    whole = [call, thinking.opener, thinking.closer, thinking.turn, *thinking.answer_heads]
    whole += [format.calls.opener, '{"arguments": {}, "name": "f"}', format.calls.closer]
    starts = st.integers(0, len(call)).map(lambda at: call[:at])
    pieces = st.sampled_from(whole + re.findall(r"<[^>]*>|\W|\w+", call)) | starts | TEXT
    return st.lists(pieces, max_size=8).map("".join)


@each_format
@given(data=st.data(), cuts=CUTS)
def test_any_text_reads_the_same_however_it_is_cut(format, data, cuts):
    text = data.draw(soup(format))
    assert parse(format, cut(text, cuts)) == parse(format, text) == parse(format, [text])


@each_format
@settings(max_examples=50)
@given(string=TEXT, nested=st.dictionaries(st.sampled_from("xy"), VALUES), cuts=CUTS)
def test_any_arguments_come_back_as_they_were_written(format, string, nested, cuts):
    arguments = {"s": string, "o": nested}
    *rest, ((name, found),) = parse(format, cut(format.calls.write([("f", arguments)]), cuts))
    assert (rest, name, json.loads(found)) == (["", ""], "f", arguments)


@each_format
@settings(max_examples=50)
@given(thought=TEXT, answer=TEXT, cuts=CUTS)
def test_no_text_is_lost(format, thought, answer, cuts):
    form = format.thinking
    opening = f"{form.opener}T{thought}.{form.closer}{form.turn}{form.answer_heads[0]}"
    answer = f"A{answer}{format.calls.write([('unknown', {'s': answer})])}{answer}"
    assert parse(format, cut(opening + answer, cuts)) == (f"T{thought}.", answer, [])


@given(text=st.text("abc", max_size=30), stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=4), cuts=CUTS)  # fmt: skip
def test_stop_strings_cut_at_the_same_place_however_the_text_comes(text, stops, cuts):
    def through(pieces):
        stop = StopFilter(stops)
        passed = "".join(stop.add(piece) for piece in pieces if not stop.stopped)
        return passed + stop.ending_with(""), stop.matched

    passed, matched = through(text)
    assert through([text]) == through(cut(text, cuts)) == (passed, matched)
    assert text.startswith(passed + matched) if matched else passed == text
    assert not any(stop in passed for stop in stops)


def work(family, turn, monkeypatch):
    """The characters that are looked at, and those that are written to the record."""
    looked_at = []
    for name in ("peek", "until"):

        def counted(cursor, pattern, real=getattr(Cursor, name)):  # noqa: B008
            looked_at.append(len(cursor.text))
            return real(cursor, pattern)

        monkeypatch.setattr(Cursor, name, counted)
    text, last = prepare(family.pipeline, messages=ask("Hi"), tools=TOOLS).text, None
    for token in family.encode(turn):
        text.add(token)
        if (tail := text.tail(final=False)) != last:
            looked_at.append(len(str(last := tail)))
    monkeypatch.undo()
    return sum(looked_at)


@each_form
@pytest.mark.parametrize(
    "turn",
    [
        lambda family, text: family.writes(calls=[("weather", {"city": text})]),
        lambda family, text: family.writes(calls=[("weather", {"other": [text]})]),
        lambda family, text: family.writes(text, text),
        lambda family, text: '{"arguments": {"city": "' + text,
        lambda family, text: '<tool_call>{"arguments": {"city": "' + text,
        lambda family, text: "\n" * len(text),
    ],
    ids=["string", "nested", "prose", "bare, name last", "name last", "blank"],
)
def test_the_work_is_linear(family, turn, monkeypatch):
    short, long = (work(family, turn(family, "a b\t" * n), monkeypatch) for n in (250, 1000))
    assert long < 5 * short


def test_a_long_call_with_its_name_last_is_whole_at_the_end():
    family, arguments = FAMILIES["qwen2.5"], json.dumps({"city": "a" * 1000})
    turn = f'<tool_call>{{"arguments": {arguments}, "name": "weather"}}'
    for said, expected in [(turn, ("", "", [("weather", arguments)])), (turn[:-1], ("", turn[:-1], []))]:  # fmt: skip
        prepared = prepare(family.pipeline, messages=ask("Hi"), tools=TOOLS)
        assert read(prepared, family.encode(said)) == expected


@pytest.mark.parametrize(
    ("stop", "said", "expected", "matched"),
    [
        ("<|im_start|>", "Yes\n<|im_start|>user", ("", "Yes\n"), True),
        ("<|im_start|>", "<think>Hm<|im_start|>user", ("Hm", ""), True),
        ("<|im_start|>user", "a<|im_start|>b<|im_start|>user", ("", "ab"), True),
        ("<|im_start|>user", "a<|im_start|>us", ("", "aus"), False),
        ("<|im_end|>", "Yes<|im_end|>", ("", "Yes"), False),  # the end of its turn
    ],
)
def test_a_special_token_in_a_stop_string(stop, said, expected, matched):
    family, deltas = FAMILIES["qwen3"], []
    text = prepare(family.pipeline, messages=ask("Hi"), tools=TOOLS, stop=[stop]).text
    deltas += (text.add(token) for token in family.encode(said) if not text.stopped)
    tail = text.tail(final=True)
    assert summary([*deltas, tail])[:2] == expected
    assert (text.stopped, tail.get("stop_sequence")) == (matched, stop if matched else None)


def resumed(pipeline, prompt_ids, reply_format, **fields):
    request = Request(messages=ask("Hi"), **fields)
    return pipeline.prepare(Claim(":id", "fence", 1, request, prompt_ids, [], 0, reply_format))


def test_a_reply_that_the_first_release_began_is_read_and_constrained_as_it_was_then():
    family = FAMILIES["qwen3.5"]
    prompt_ids = prepare(family.pipeline, messages=ask("Hi")).prompt_ids
    call = "<tool_call>\n<function=time>\n</function>\n</tool_call>"
    for fields, said, expected in [
        ({"tools": TOOLS}, f"Hm\n</think>\n\nSo\n{call}", ("Hm\n", f"So\n{call}", [])),
        ({"regex": "yes"}, "yes<|im_end|>", ("", "yes", [])),
        ({"tools": TOOLS, "tool_choice": "required"}, CALL, ("", "", [("weather", '{"city": "Oslo"}')])),
    ]:  # fmt: skip
        prepared = resumed(family.pipeline, prompt_ids, "", **fields)
        assert read(prepared, family.encode(said)) == expected


def test_a_reply_keeps_its_format_on_a_worker_that_would_choose_another():
    tokenizer = byte_tokenizer()
    begun = prepare(pipeline_for(tokenizer, reply_format="glm"), messages=ask("Hi"), tools=TOOLS)
    moved = resumed(
        pipeline_for(tokenizer), begun.prompt_ids, begun.text.record["reply_format"], tools=TOOLS
    )
    assert read(moved, tokenizer.encode("<tool_call>time</tool_call>")) == (
        "",
        "",
        [("time", "{}")],
    )
