import json
import re
import threading

import jsonschema
import pytest

from tests.support import local
from tests.support.http import ask
from tests.support.models import BOS
from tests.support.wire import text_of
from tokenwire_workers.text.constraints import compiler


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


ITEM = closed(
    name={"type": "string", "maxLength": 6}, count={"type": "integer", "minimum": 1, "maximum": 99}
)
ORDER = closed(
    state={"enum": ["open", "paid"]},
    items={"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 3},
    gift={"anyOf": [{"type": "null"}, closed(wrapped={"type": "boolean"})]},
) | {"$defs": {"item": ITEM}}


def test_fifty_samples_under_a_nested_schema_all_validate(system):
    format = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
    body = {
        "messages": ask("An order"),
        "response_format": format,
        "temperature": 1,
        "n": 50,
        "seed": 0,
    }
    choices = system.gateway.http.post("/v1/chat/completions", json=body).json()["choices"]
    texts = {choice["message"]["content"] for choice in choices}
    assert len(texts) == 50
    for text in texts:
        jsonschema.validate(json.loads(text), ORDER)


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": r"(yes|no)-[0-9]{3}"},
        {"grammar": 'start: ("yes" | "no") "-" /[0-9]{3}/'},
        {"grammar": 'root ::= ("yes" | "no") "-" [0-9] [0-9] [0-9]'},
    ],
)
def test_regex_lark_and_gbnf(wire, constraint):
    frames = wire.generate(prompt="Hi", ignore_eos=True, **constraint)
    assert re.fullmatch(r"(yes|no)-\d{3}", text_of(frames))
    assert frames[-1]["finish_reason"] == "eos_token"


@pytest.mark.parametrize("constraint", [{"regex": "("}, {"grammar": "start: nothing"}, {"json_schema": {"$ref": "#/x"}}])  # fmt: skip
def test_a_grammar_that_cannot_compile_is_refused_by_name(wire, constraint):
    error = wire.generate(prompt="Hi", **constraint)[-1]["error"]
    assert error["code"] == "invalid_request"
    assert error["message"].startswith(f"{next(iter(constraint))}: can't be compiled: ")


def test_a_dead_end_is_a_constraint_violation(wire):
    frames = wire.generate(
        prompt="Hi", grammar='start: "ab" never\nnever: "c" never2\nnever2: never2 "d"'
    )
    assert (frames[-1]["finish_reason"], frames[-1]["error"]["code"]) == (
        "constraint_violation",
    ) * 2
    assert text_of(frames).startswith("ab")


def test_compiling_does_not_hold_up_the_engine(model_folder, monkeypatch):
    model, compiling, release = local.load(model_folder()), threading.Event(), threading.Event()

    def slow_matcher(*arguments, real=compiler.LLMatcher, **options):
        compiling.set()
        release.wait(60)
        return real(*arguments, **options)

    monkeypatch.setattr(compiler, "LLMatcher", slow_matcher)
    slow = threading.Thread(target=lambda: local.prepare(model, prompt="Hi", grammar='start: "a"'))
    slow.start()
    assert compiling.wait(60)
    (other,) = local.run(model, {"prompt": "Hi", "max_tokens": 5, "ignore_eos": True})
    assert (len(other.ids), slow.is_alive()) == (5, True)
    release.set()
    slow.join()


def test_done_names_the_stop_string_that_matched(system, wire):
    stops = ["never", "ENDING", "<s>"]
    for pieces, matched in [((" EN", "DING"), "ENDING"), ((BOS, "b"), "<s>"), ((), None)]:
        frames = wire.generate(prompt=system.script("a", *pieces).prompt, stop=stops)
        assert (text_of(frames).strip(), frames[-1].get("stop_sequence")) == ("a", matched)


def test_an_image_is_refused_by_name(system):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    refusal = system.gateway.http.post("/v1/chat/completions", json={"messages": ask([image])})
    assert refusal.status_code == 400
    assert "tiny does not support image input" in refusal.json()["error"]["message"]
