"""Each family through OpenAI's SDK, on a model that answers as its template would have it."""

import json

import openai
import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.families import FAMILIES
from tests.support.http import TOOLS, ask

OSLO = ("weather", {"city": "Oslo"})
SERVED = [name for name in FAMILIES if name not in ("qwen3-vl", "llama3.2", "llama3.3", "qwen3.6")]


@pytest.fixture(scope="module")
def pool(tmp_path_factory, model_folder):
    with Cluster(tmp_path_factory.mktemp("families"), model_folder()) as pool:
        url = f"{pool.add_gateway().url}/v1"
        with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as pool.sdk:
            yield pool


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]


@pytest.mark.parametrize("name", SERVED)
def test_a_call_a_forced_call_and_the_next_turn(pool, name, tmp_path):
    family = FAMILIES[name]
    worker = pool.add_worker(model=family.save(tmp_path), served_name=name, prefill_tokens=1024)
    thought = None if family.thinking == "none" else "I wonder."

    def prompt_for(turn):
        return pool.script(*family.encode(turn)).prompt

    def create(messages, **options):
        asked = {"model": name, "tools": TOOLS, "reasoning_effort": "medium", "temperature": 0}
        return pool.sdk.chat.completions.create(messages=messages, **asked | options).choices[0]

    history = ask(prompt_for(family.writes("", thought, [OSLO])))
    called = create(history)
    assert (called.message.content, calls_of(called.message)) == (None, [OSLO])
    assert getattr(called.message, "reasoning_content", None) == thought
    assert called.finish_reason == "tool_calls"

    # The model would name another city, whose name is as long.
    wrong = prompt_for(family.writes("", thought, [("weather", {"city": "Oxyz"})]))
    forced = create(ask(wrong), tool_choice=TOOLS[0])
    assert (forced.message.content, calls_of(forced.message)) == (None, [OSLO])

    result = {"role": "tool", "tool_call_id": called.message.tool_calls[0].id}
    result["content"] = prompt_for(family.writes("It is sunny.", thought))
    answered = create([*history, called.message, result])
    assert (answered.message.content, answered.finish_reason) == ("It is sunny.", "stop")
    worker.kill()


def test_a_strict_call_survives_its_workers_death_halfway(pool, tmp_path):
    family = FAMILIES["gemma4"]
    options = {"model": family.save(tmp_path), "served_name": "moved", "prefill_tokens": 1024}
    first = pool.add_worker(**options)
    turn = family.writes("", "I wonder.", [("weather", {"city": "Oxyz"})])
    script = pool.script(*family.encode(turn), gated=True)
    script.allow(len(family.encode(turn.partition("xyz")[0])))
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    asked = {"messages": ask(script.prompt), "tools": strict, "reasoning_effort": "low"}
    with pool.sdk.chat.completions.stream(model="moved", **asked) as events:
        next(event for event in events if getattr(event, "arguments", "") == '{"city": "O')
        first.kill()
        wait_for(lambda: not pool.info(first))
        script.allow()
        pool.add_worker(**options)
        message = events.get_final_completion().choices[0].message
    assert (message.content or None, calls_of(message)) == (None, [OSLO])
    assert message.reasoning_content == "I wonder."
