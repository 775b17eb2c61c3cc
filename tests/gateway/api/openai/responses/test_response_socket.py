"""Responses over a WebSocket, through `responses.connect()`."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponsesServerEvent
from websockets.exceptions import ConnectionClosed

from tests.support.cluster import wait_for
from tests.support.http import CALL, WEATHER, ask
from tests.support.teams import mint
from tokenwire import limits
from tokenwire_gateway.api.openai.responses.socket import OPEN_RESPONSES

ENDS = ("response.completed", "response.incomplete", "response.failed", "error")
TOOLS = [{"type": "function", **WEATHER}]
EVENT = pydantic.TypeAdapter(ResponsesServerEvent)


@pytest.fixture
def socket(sdk):
    with sdk.responses.connect() as connection:
        yield connection


def until(socket, *kinds):
    events = [EVENT.validate_json(socket.recv_bytes())]
    while events[-1].type not in kinds:
        events.append(EVENT.validate_json(socket.recv_bytes()))
    return events


def turn(socket, **fields):
    socket.send_raw(json.dumps({"type": "response.create", **fields}))
    return until(socket, *ENDS)[-1]


def test_two_turns_with_store_false(system, sdk, socket):
    opening = ask(system.script(CALL).prompt)
    socket.response.create(model="tiny", input=opening, tools=TOOLS, store=False)
    events = until(socket, *ENDS)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    first = events[-1].response
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id}
    result["output"] = system.script("Sunny").prompt
    socket.response.create(model="tiny", input=[result], previous_response_id=first.id, store=False)
    second = until(socket, *ENDS)[-1].response
    spelt_out = sdk.responses.create(model="tiny", input=[*opening, call, result])
    assert second.output_text == "Sunny"
    assert second.usage.input_tokens == spelt_out.usage.input_tokens
    referred = turn(socket, input=[*opening, {"id": call.id}, result], store=False).response
    assert referred.usage.input_tokens == spelt_out.usage.input_tokens

    assert system.gateway.http.get(f"/v1/generations/{first.id}").status_code == 404
    wait_for(lambda: not system.record(first.id))
    with sdk.responses.connect() as other:
        error = turn(other, input="More", previous_response_id=first.id, stream_id="a")
    assert (error.status, error.stream_id) == (400, "a")
    assert (error.error.code, error.error.param) == (
        "previous_response_not_found",
        "previous_response_id",
    )


def test_lanes_run_side_by_side_and_each_in_order(system, sdk, socket):
    slow, behind = system.script("a", endless=True), system.script("red")
    for lane, script in (("a", slow), ("a", behind), ("b", system.script("blue"))):
        socket.response.create(model="tiny", input=script.prompt, stream_id=lane, store=False)
    events = until(socket, *ENDS)
    assert (events[-1].stream_id, events[-1].response.output_text) == ("b", "blue")
    events += until(socket, "response.output_text.delta")
    assert {event.stream_id for event in events} == {"a", "b"}
    assert behind.entered == 0
    running = next(event.response.id for event in events if event.stream_id == "a")
    assert sdk.responses.cancel(running).status == "cancelled"
    ends = [until(socket, *ENDS)[-1] for _ in range(2)]
    assert [(end.stream_id, end.response.status) for end in ends] == [
        ("a", "cancelled"),
        ("a", "completed"),
    ]
    assert ends[1].response.output_text == "red"


@pytest.mark.parametrize("store", [False, True])
def test_generate_false_only_warms_the_cache(system, socket, store):
    script = system.script("red")
    fields = {"instructions": f"{store} " + "Be brief. " * 9, "store": store}
    warmed = turn(socket, input=script.prompt, generate=False, **fields).response
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    answer = turn(socket, previous_response_id=warmed.id, **fields).response
    assert (answer.output_text, answer.usage.input_tokens) == ("red", warmed.usage.input_tokens)
    assert answer.usage.input_tokens_details.cached_tokens >= 96
    bare = turn(socket, generate=False, **fields).response
    after = turn(socket, input=script.prompt, previous_response_id=bare.id, **fields).response
    assert after.usage.input_tokens == warmed.usage.input_tokens


def test_a_stored_response_is_resumed_over_http_and_an_unstored_one_ends(system, sdk, other_sdk):
    stored, unstored = (system.script("ab", endless=True) for _ in range(2))
    with sdk.responses.connect() as socket:
        socket.response.create(model="tiny", input=unstored.prompt, store=False, stream_id="u")
        gone = until(socket, "response.in_progress")[-1].response.id
        socket.response.create(model="tiny", input=stored.prompt, max_output_tokens=200)
        id = until(socket, "response.in_progress")[-1].response.id
    wait_for(lambda: not system.record(gone) and system.record(id)["state"] in ("paused", "done"))
    rest = list(other_sdk.responses.retrieve(id, stream=True, starting_after=1))
    assert (rest[0].sequence_number, rest[-1].response.output_text) == (2, "ab" * 100)
    assert unstored.computed < 2000


def test_a_refusal_or_a_failure_leaves_the_socket_usable(system, socket):
    for fields, status, named in (
        ({"input": "Hi", "temperature": "hot"}, 400, "temperature"),
        ({"input": "a" * 3000}, 400, "input: This model's maximum context length is 2048"),
        ({"input": "Hi", "model": "gpt-9"}, 404, "gpt-9"),
        ({"input": "Hi", "stream_id": 5}, 400, "stream_id"),
        ({"type": "response.dance"}, 400, "response.dance"),
        ({}, 400, "input: required"),
    ):
        error = turn(socket, **fields)
        assert (error.type, error.status, named in error.error.message) == ("error", status, True)
    socket.send_raw("{")
    assert "not valid JSON" in socket.recv().error.message
    socket.response.steer(input="Shorter", previous_response_id="resp_1")
    (refused,) = until(socket, "response.steer.failed")
    assert (refused.error.code, refused.steer.input) == ("steering_not_supported", "Shorter")
    socket.response.create(input=system.script("abc", fault="raise", fault_at=2).prompt)
    *before, error = until(socket, *ENDS)
    assert (error.status, error.error.code) == (500, "engine_error")
    assert error.sequence_number == len(before)
    # A failure has one ending, so the next that comes is the next turn's.
    assert turn(socket, input=system.script("red").prompt).response.output_text == "red"


@pytest.mark.parametrize("refused", [False, True])
def test_a_failed_turn_takes_its_unstored_parent_along_unless_it_is_a_fork(system, socket, refused):
    red, broken = (
        system.script("red").prompt,
        system.script("abc", fault="raise", fault_at=2).prompt,
    )
    parent = turn(socket, input=red, store=False, stream_id="a").response
    after = {"previous_response_id": parent.id, "store": False}
    failing = {"input": "a" * 3000 if refused else broken}
    assert turn(socket, **failing, **after, stream_id="b").type == "error"
    assert turn(socket, input=red, **after, stream_id="a").type == "response.completed"
    assert turn(socket, **failing, **after, stream_id="a").type == "error"
    assert turn(socket, input=red, **after).error.code == "previous_response_not_found"


def test_a_socket_holds_only_so_many_responses(system, socket):
    prompt = system.script("a", gated=True).prompt
    for _ in range(OPEN_RESPONSES + 1):
        socket.response.create(model="tiny", input=prompt, store=False)
    assert until(socket, "error")[-1].status == 429


def test_only_so_many_bytes_wait_in_its_lanes(system, socket):
    socket.response.create(input=system.script("a", gated=True).prompt, store=False)
    size = limits.MESSAGE_BYTES - 1000
    for _ in range(limits.CALL_BYTES // size + 1):
        socket.response.create(input="a" * size, store=False)
    error = until(socket, "error")[-1]
    assert (error.status, "bytes may wait" in error.error.message) == (429, True)


def test_the_open_responses_header_holds_for_a_socket(system, sdk):
    with sdk.responses.connect(extra_headers={"OpenResponses-Version": "latest"}) as socket:
        socket.response.create(input=system.script("<think>H</think>Well").prompt)
        events = (json.loads(socket.recv_bytes()) for _ in range(5))
        assert [event["type"] for event in events if "delta" in event] == [
            "response.reasoning.delta"
        ]


def assert_turned_away(socket):
    assert socket.recv().status == 401
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv()
    assert closed.value.rcvd.code == 4401


def test_keys_tokens_and_a_tokens_system_prompt(system, sdk, tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text('[ann]\nkeys = ["ann-key"]\n')
    gateway = system.add_gateway(keys_file=keys)

    def client(credential):
        return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=credential, max_retries=0)

    def token(**claims):
        return mint(gateway, "ann-key", "ada", **claims)

    try:
        for credential in ("wrong", token(expires_in=2)):
            with client(credential).responses.connect() as socket:
                assert_turned_away(socket)

        prompt, holder = system.script("red").prompt, client(token(system="Be brief."))
        talk = [*ask(prompt), {"role": "assistant", "content": "red"}, *ask("More")]
        expected = sdk.responses.input_tokens.count(input=talk, instructions="Be brief.")
        # Under another token, the same user began a conversation with a system message of its own.
        planted = [{"role": "developer", "content": "Be long."}, *ask(prompt)]
        earlier = client(token()).responses.create(input=planted)
        with holder.responses.connect() as socket:
            for store in (False, True):
                first = turn(socket, input=prompt, store=store).response
                second = turn(socket, input="More", previous_response_id=first.id).response
                assert second.usage.input_tokens == expected.input_tokens
            for way_round in (
                {"instructions": "Be long."},
                {"previous_response_id": earlier.id},
                {"input": planted},
                {"subject": "bob"},
            ):
                body = {"input": prompt} | way_round
                assert turn(socket, **body).status == 403
                with pytest.raises(openai.PermissionDeniedError):
                    holder.responses.create(extra_body=body)
        with client("ann-key").responses.connect() as socket:
            hers = turn(socket, input=prompt, subject="ada", store=False).response
            his = turn(socket, input="More", previous_response_id=hers.id, subject="bob")
            assert his.error.code == "previous_response_not_found"
            keys.write_text('[ann]\nkeys = ["another-key"]\n')
            assert_turned_away(socket)
    finally:
        gateway.kill()
    assert "Traceback" not in gateway.output
