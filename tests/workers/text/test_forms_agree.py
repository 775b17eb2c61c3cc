"""A schema lets the same calls through in every tool form."""

import json
import random
from functools import cache

import pytest

from tests.support.families import pipeline_for, prepare
from tests.support.models import EOS, byte_tokenizer
from tokenwire.request import Request
from tokenwire_workers.text import schemas
from tokenwire_workers.text.constraints.compiler import GrammarCompiler
from tokenwire_workers.text.constraints.strings import FORMATS
from tokenwire_workers.text.forms import CALL_FORMS, HERMES, NO_THINKING, ReplyFormat

STRING = {"type": "string"}
TOKENIZER = byte_tokenizer()
BYTES = {
    byte: token
    for text in (*map(chr, range(128)), "é")
    for byte, token in zip(text.encode(), TOKENIZER.encode(text, add_special_tokens=False), strict=True)
}  # fmt: skip
compiler = cache(lambda: GrammarCompiler(TOKENIZER, len(TOKENIZER), [EOS]))
OTHER_THAN_JSON = [form for form in CALL_FORMS if form.arguments]
each_form = pytest.mark.parametrize("form", CALL_FORMS, ids=lambda form: form.name)


def taking(schema, **more):
    return {"properties": {"a": schema}, "required": ["a"], **more}


def accepted(form, parameters, values):
    """The form that a forced call takes, and the values of `a` that it may have."""
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    request = Request(messages=[{"role": "user", "content": "Hi"}], tools=tools, tool_choice="required")  # fmt: skip
    constraint, used = compiler().compile(request, ReplyFormat(form, NO_THINKING), "no thought")

    def fits(value):
        ids = list(map(BYTES.get, used.calls.write([("f", {"a": value})]).encode()))
        return constraint._matcher.validate_tokens(ids) == len(ids)

    return used.calls, list(filter(fits, values))


POINT = {"type": "object", "properties": {"x": {"type": "integer"}}}
SECRET = {"secret": STRING | {"format": "password"}, "list": {"type": "array", "items": {"$ref": "#/components/secret"}}}  # fmt: skip


@each_form
@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        (taking(STRING | {"format": "ipv4"}), ["10.0.0.255"], ["10.0.0.256", "a"]),
        (taking(STRING | {"pattern": r"^\d+\$"}), ["5$", "5$ each"], ["5", "a5$"]),
        (taking(STRING | {"pattern": "^a|b$"}), ["ax", "x\nb"], ["xa", "bx"]),
        (taking({"type": ["string", "null"], "pattern": "b"}), ["ab", None], ["a"]),
        (taking({"$ref": "#/definitions/p"}, definitions={"p": POINT}), [{"x": 1}], [{"x": 1, "y": 2}]),
        (taking({"$ref": "#/components/secret"}, components=SECRET), ["any"], []),
        (taking({"$ref": "#/components/list"}, components=SECRET), [["any"]], [[1]]),
        (taking({"additionalProperties": False, "anyOf": [POINT]}), [{}], [{"x": 1}]),
    ],
    ids=["ipv4", "dollar", "anchors", "nullable", "definitions", "components", "nested components", "merged"],
)  # fmt: skip
def test_a_schema_is_held_to_in_the_models_own_form(form, parameters, good, bad):
    assert accepted(form, parameters, good + bad) == (form, good)


@each_form
def test_a_tool_that_is_a_reference_takes_only_what_it_lists(form):
    for kept_in in ("$defs", "definitions", "components"):
        for key, values in (("a", ["x"]), ("b", [])):
            parameters = {"$ref": f"#/{kept_in}/f", kept_in: {"f": {"properties": {key: STRING}}}}
            assert accepted(form, parameters, ["x"]) == (form, values)


def test_an_unknown_format_is_a_remark_in_an_answer_and_in_a_grammar():
    schema, pipeline = {"$ref": "#/components/secret", "components": SECRET}, pipeline_for(TOKENIZER)  # fmt: skip
    for fields in ({"json_schema": schema}, {"grammar": f"start: %json {json.dumps(schema)}"}):
        assert prepare(pipeline, prompt="Hi", **fields).constraint.forced() == TOKENIZER.encode('"', add_special_tokens=False)  # fmt: skip


EXAMPLES = {
    "date": ["2023-02-29", "2024-12-31", "2024-04-30"],
    "time": ["23:59:60z", "01:02:03.5+02:00"],
    "date-time": ["2024-01-31t10:00:00Z", "2024-11-30T10:00:00-01:30"],
    "duration": ["P1Y2M3DT4H5M6S", "PT5M", "P2W"],
    "email": ["a.b+c@d-e.fg", "o'n@[10.0.0.1]"],
    "hostname": ["a--b.c1", "a" * 63],
    "ipv4": ["192.168.0.255", "0.10.249.1"],
    "ipv6": ["::", "1:2:3:4:5:6:7:8", "fe80::1:2", "1:2:3::5:6:7:8"],
    "uri": ["HTTP://u:p@h:80/a%20b?q=/#f", "a:", "x://[::1]/", "urn:a:b", "f:/a//b"],
    "uuid": ["123e4567-E89b-12d3-a456-426614174000"],
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_takes_the_same_strings_bare_as_in_json(name):
    draw, values = random.Random(0), list(EXAMPLES[name])
    for text in EXAMPLES[name] * 60:
        at = draw.randrange(len(text))
        added = draw.choice(["", draw.choice(text), draw.choice("0369aZ:.-/@%[#_ é")])
        values.append(text[:at] + added + text[at + draw.randrange(3) :])
    parameters = taking(STRING | {"format": name})
    _, expected = accepted(HERMES, parameters, values)
    assert set(EXAMPLES[name]) <= set(expected) < set(values)
    for form in OTHER_THAN_JSON:
        assert accepted(form, parameters, values) == (form, expected)


LEAVES = [
    *({"type": kind} for kind in ("boolean", "null", "number", ["integer", "null"], "object")),
    *(STRING | {"pattern": each} for each in ("a", "^a|b$", r"^\d+\$", "^[a|$]+$", "(^a|b)")),
    *(STRING | {"format": each} for each in ("ipv4", "date", "password")),
    *(STRING | {"minLength": 2}, STRING | {"maxLength": 1}, {"enum": ["a", 3, None]}, {}),
    *({"const": True}, {"type": "integer", "minimum": 2}, {"type": "number", "multipleOf": 0.5}),
]
SCALARS = ["", "a", "xb", "x\na", "5$ a", "1.2.3.4", "2023-02-29", 1, 3, -2.5, True, False, None]


def drawn_schema(draw, kept, depth):
    if not depth:
        return draw.choice(LEAVES)
    one, other = (drawn_schema(draw, kept, draw.randrange(depth)) for _ in "12")
    place, name = draw.choice(list(kept)), str(draw.random())
    kept[place][name] = one
    pair = {"type": "object", "properties": {"x": one, "y": other}}
    return draw.choice(
        [
            {"$ref": f"#/{place}/{name}"},
            {draw.choice(["anyOf", "oneOf"]): [one, other]},
            {"allOf": [one, {"title": "t"}][: draw.randint(1, 2)]},
            {"type": "array", "items": one, draw.choice(["minItems", "maxItems"]): 1},
            pair | {"required": draw.choice([[], ["x"], ["z"]])},
            {"type": "object", "properties": {"x": one}, "additionalProperties": other},
        ]
    )


def test_each_form_accepts_what_hermes_does_or_falls_back_on_it():
    draw, in_own_form, taken = random.Random(0), 0, 0
    for _ in range(60):
        kept = {"$defs": {}, "definitions": {}, "components": {}}
        parameters = taking(drawn_schema(draw, kept, draw.randrange(4)), **kept)
        values = [*SCALARS, [], {}, *([each] * draw.randint(1, 2) for each in SCALARS)]
        values += [{key: draw.choice(SCALARS) for key in keys} for keys in ["x", "xy", "xz"] * 5]
        # Written bare, the number 1 is also the string "1".
        spelt = [each if isinstance(each, str) else json.dumps(each) for each in values]
        _, expected = accepted(HERMES, parameters, values + spelt)
        expected = set(map(json.dumps, expected))
        for form in [
            *OTHER_THAN_JSON,
            draw.choice([each for each in CALL_FORMS if not each.arguments]),
        ]:
            used, found = accepted(form, parameters, values)
            is_bare = used.name in ("qwen-xml", "glm")
            assert used in (form, HERMES)
            wanted = [
                value
                for value, text in zip(values, spelt, strict=True)
                if json.dumps(value) in expected or (is_bare and json.dumps(text) in expected)
            ]
            assert [each for each in found if repr(each) not in map(repr, wanted)] == [], (
                form.name,
                parameters,
            )
            # The lexer can't take back JSON that it has begun to read as a bare string.
            if is_bare and "string" in schemas.ArgumentSchemas(parameters).of("a")[1]:
                wanted = [each for each in wanted if isinstance(each, str | bool | None)]
            assert [each for each in wanted if repr(each) not in map(repr, found)] == [], (
                form.name,
                parameters,
            )
            in_own_form += bool(used.arguments)
            taken += len(found)
    assert in_own_form > 120 and taken > 600


def test_a_chain_of_references_is_followed_once_for_all_arguments(monkeypatch):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)}
    root = {"$ref": "#/$defs/0", "$defs": chain | {"3000": {"additionalProperties": STRING}}}
    followed, resolve = [], schemas.resolve
    monkeypatch.setattr(schemas, "resolve", lambda *given: followed.append(1) or resolve(*given))
    arguments = schemas.ArgumentSchemas(root)
    assert all(arguments.of(f"k{n}") == ([STRING], {"string"}) for n in range(100))
    assert len(followed) == 3001
