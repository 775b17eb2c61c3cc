"""Bad input gets an error that names its cause, and disturbs no other stream."""

import json

import pytest

from tests.support.wire import text_of


def generate(**fields):
    return json.dumps({"type": "generate", "prompt": "Hello"} | fields)


def chat(*messages):
    return generate(prompt=None, messages=messages)


REFUSED = [
    ("hello", "invalid_request", "not valid JSON"),
    (b"{}", "invalid_request", "binary frames"),
    ("[1]", "invalid_request", "expected a JSON object, got an array"),
    ("[" * 100_000, "invalid_request", "at most 64 levels"),
    ("{}", "invalid_request", "type: must be one of"),
    ('{"type": "dance"}', "invalid_request", "got 'dance'"),
    ('{"type": ["stop"]}', "invalid_request", "type: must be one of"),
    ('{"type": "stop"}', "invalid_request", "id: required"),
    ('{"type": "attach", "id": "nobody"}', "not_found", "'nobody'"),
    ('{"type": "stop", "id": "nobody"}', "not_found", "'nobody'"),
    (generate(id="a b"), "invalid_request", "id: string should match"),
    (generate(max_tokens="5"), "invalid_request", 'max_tokens: input should be a valid integer, got "5"'),
    (generate(max_tokens=True), "invalid_request", "max_tokens: input should be a valid integer"),
    (generate(max_tokens=0), "invalid_request", "max_tokens: must be at least 1"),
    (generate(top_p=1.5), "invalid_request", "top_p: input should be less than or equal to 1, got 1.5"),
    (generate(temperature=float("nan")), "invalid_request", "temperature: input should be a finite"),
    (generate(temprature=1), "invalid_request", "temprature: unknown option; did you mean temperature?"),
    (generate(count_only=True), "invalid_request", "count_only: unknown option"),
    (generate(stop=[""]), "invalid_request", "stop.0: string should have at least 1"),
    (generate(logit_bias={"a": 1}), "invalid_request", "logit_bias: keys must be token ids"),
    (generate(prompt=""), "invalid_request", "prompt: must not be empty"),
    (generate(prompt=5), "invalid_request", "prompt: must be a string or an array of token ids"),
    (generate(prompt="a\ud800"), "invalid_request", "prompt: holds a lone surrogate"),
    (generate(**{"\ud800": 1}), "invalid_request", "lone surrogate"),
    (generate(prompt=None), "invalid_request", "give either prompt or messages"),
    (chat(), "invalid_request", "messages: list should have at least 1"),
    (chat({"role": "robot"}), "invalid_request", 'got "robot"'),
    (chat({"role": "user", "content": [{"type": "image_url"}]}), "invalid_request", "messages.0.content.0: tiny does not support image"),
    (generate(model="gpt-9"), "model_not_found", "'gpt-9' is not served; choose from tiny"),
]  # fmt: skip

# Only a worker has the tokenizer, so these are accepted and then end.
FAILED = [
    (generate(prompt="a" * 3000), "context_length_exceeded", "maximum context length is 2048 tokens, and the prompt has 3001"),
    (generate(prompt="a" * 10**6), "context_length_exceeded", "maximum context length is 2048 tokens, and the prompt has over 2048"),
    (generate(prompt=[5, 10**30]), "invalid_request", f"token ids go from 0 to 268, got {10**30}"),
    (generate(prompt=[-1]), "invalid_request", "got -1"),
    (generate(logit_bias={"9999": 1}), "invalid_request", "logit_bias: token ids go from 0 to 268"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("frame", "code", "message"), REFUSED + FAILED, ids=lambda v: ascii(v)[-32:]
)
def test_a_clear_error_beside_a_running_stream(system, wire, frame, code, message):
    script = system.script("abc", gated=True)
    wire.send("generate", prompt=script.prompt)
    script.allow(1)
    before = wire.until("token")
    wire.socket.send(frame)
    if (frame, code, message) in FAILED:
        accepted, done = wire.until("done")
        assert (accepted["type"], done["finish_reason"]) == ("accepted", "error")
        error = done["error"]
    else:
        (error,) = wire.until("error")
    assert error["code"] == code
    assert message in error["message"]
    script.allow()
    assert text_of(before + wire.until("done")) == "abc"


def test_an_error_echoes_id_and_ref(wire):
    wire.send("generate", id="mine", ref={"row": 3}, prompt="Hello", top_k="x")
    error = wire.receive()
    assert (error["id"], error["ref"], error["param"]) == ("mine", {"row": 3}, "top_k")


def test_an_error_never_repeats_the_prompt(wire):
    for messages in ("a secret", ["a secret"], [{"role": "user", "content": {"a secret": 1}}]):
        wire.send("generate", messages=messages)
        assert "secret" not in wire.receive()["message"]
