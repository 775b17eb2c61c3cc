"""However a generation ends, each dialect reports the true reason."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import wait_for
from tests.support.dialects import DIALECTS, SOCKETS
from tokenwire import TokenwireError

ALL = DIALECTS | SOCKETS
# In the words of the protocol, OpenAI's choices, Responses, Anthropic and useChat.
ENDS = {
    "eos": ("eos_token", "stop", "completed", "end_turn", "stop"),
    "stop string": ("stop_sequence", "stop", "completed", "stop_sequence", "stop"),
    "max_tokens": ("max_length", "length", "incomplete", "max_tokens", "length"),
    "max_nfe": ("max_nfe", "max_nfe", "incomplete", "max_tokens", "length"),
    "repetition": ("repetition", "repetition", "incomplete", "max_tokens", "length"),
    "stopped": ("user_stopped", "user_stopped", "cancelled", "user_stopped", "other"),
    "deleted": ("user_stopped", "user_stopped", "cancelled", "user_stopped", "other"),
}
WORDS = {"generations": 0, "socket": 0, "completions": 1, "chat": 1, "responses": 2}
WORDS |= {"responses socket": 2, "messages": 3, "ui": 4}
OPTIONS = {
    "eos": {},
    "stop string": {"stop": "c"},
    "max_tokens": {"max_tokens": 2},
    "max_nfe": {"max_nfe": 2},
    "repetition": {"max_repetition_run": 2},
}


def interrupted(system, dialect, act):
    """The reply to a call to whose generation `act` is done, once a reader has it running."""
    chat, script = secrets.token_hex(4), system.script("a", endless=True)

    def in_mid_reply():
        found = system.gateway.http.get("/v1/generations", params={"chat": chat}).json()["data"]
        return next((each["id"] for each in found if len(each["text"]) > 10), None)

    with ThreadPoolExecutor() as threads:
        call = threads.submit(outcome, system, dialect, script.prompt, chat=chat, max_tokens=1900)
        id = wait_for(in_mid_reply)
        channel = f"*{id}"
        wait_for(lambda: system.redis.client.pubsub_channels(channel))
        act(id)
        return call.result(60)


def outcome(system, dialect, prompt, **options):
    try:
        return dialect.call(system.gateway, prompt, **options).end
    except TokenwireError as error:
        return error.code


@pytest.mark.parametrize("name", ALL)
def test_each_end_has_its_true_name(system, name):
    prompt, http = system.script("abbc").prompt, system.other_gateway.http
    ends = {end: outcome(system, ALL[name], prompt, **options) for end, options in OPTIONS.items()}
    ends["stopped"] = interrupted(
        system, ALL[name], lambda id: http.post(f"/v1/generations/{id}/stop")
    )
    ends["deleted"] = interrupted(
        system, ALL[name], lambda id: http.delete(f"/v1/generations/{id}")
    )
    assert ends == {end: words[WORDS[name]] for end, words in ENDS.items()}


@pytest.mark.parametrize("name", ALL)
def test_no_failure_in_mid_reply_passes_for_an_end(system, name):
    def lose(id):
        system.redis.client.delete(*system.redis.client.scan_iter(f"*{id}"))

    ends = {
        "engine_error": outcome(
            system, ALL[name], system.script("abc", fault="nan", fault_at=2).prompt
        ),
        "timeout": interrupted(system, ALL[name], system.run_out_of_time),
        "stream_lost": interrupted(system, ALL[name], lose),
    }
    for code, end in ends.items():
        assert end in (code, "error", "failed")
