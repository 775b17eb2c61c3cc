"""Continuing, forking and hurrying a reply, through a real pool."""

import json

from tests.support.cluster import wait_for
from tests.support.families import FAMILIES
from tests.support.http import ask
from tests.support.wire import ids_of, seqs_of, text_of

SAMPLED = {"temperature": 1, "frequency_penalty": 0.5, "ignore_eos": True}


def thought_of(frames):
    return "".join(frame.get("reasoning", "") for frame in frames)


def test_a_cut_reply_goes_on_with_its_seed_and_counts_only_what_is_new(system, wire):
    asked = {"prompt": "Once"} | SAMPLED
    cut = wire.generate(**asked, max_tokens=5)
    longer = wire.generate(**asked, max_tokens=4, continue_from={"id": cut[0]["id"]})
    assert system.gateway.http.delete(f"/v1/generations/{cut[0]['id']}").is_success
    longest = wire.generate(**asked, max_tokens=3, continue_from={"id": longer[0]["id"]})
    seed = int(system.record(longest[0]["id"])["seed"])
    whole = wire.generate(**asked, max_tokens=12, seed=seed)
    assert (ids_of(longest), text_of(longest)) == (ids_of(whole), text_of(whole))
    assert seqs_of(longest) == list(range(len(longest)))
    usage = longest[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5 + 9, 3)
    assert longest[1]["system_fingerprint"] == system.info(system.worker).weights

    refused = wire.generate(**asked | {"prompt": "Twice"}, continue_from={"id": whole[0]["id"]})
    assert [frame["type"] for frame in refused] == ["accepted", "done"]
    assert refused[-1]["error"]["param"] == "continue_from"


def test_one_of_several_choices_is_continued_by_its_own_id(system):
    def complete(**fields):
        body = {"prompt": "Once", "max_tokens": 3} | SAMPLED | fields
        return system.gateway.http.post("/v1/completions", json=body).json()

    id = complete(n=2, seed=1)["id"]
    refusal = complete(n=2, continue_from={"id": id})["error"]
    assert (refusal["code"], refusal["param"]) == ("not_found", "continue_from")
    assert f"{id}-0" in refusal["message"]
    (second,) = complete(continue_from={"id": f"{id}-1"})["choices"]
    assert second["text"] == complete(n=2, seed=1, max_tokens=6)["choices"][1]["text"]


def test_a_fork_of_a_running_reply_keeps_its_start_and_its_cache(system, wire):
    asked = {"prompt": "word " * 380, "max_tokens": 140} | SAMPLED
    with system.other_gateway.wire() as other:
        wire.send("generate", id="trunk", seed=1, **asked)
        trunk = wire.until("token", 10)
        fork = other.generate(**asked, seed=2, continue_from={"id": "trunk", "after": 11})
        trunk += wire.until("done")
    assert ids_of(fork)[:10] == ids_of(trunk)[:10]
    assert ids_of(fork)[10:20] != ids_of(trunk)[10:20]
    assert ids_of(trunk) == ids_of(wire.generate(seed=1, **asked))
    usage = fork[-1]["usage"]
    assert usage["prompt_tokens"] == 1901 + 10
    assert usage["cached_tokens"] >= 0.9 * usage["prompt_tokens"]


def test_at_most_two_tokens_of_thought_follow_the_command(system, wire):
    script = system.script("<think>", "a" * 40, gated=True)
    script.allow(10)
    wire.send("generate", id="hurried", messages=ask(script.prompt), max_tokens=30)
    frames = wire.until("token", 10)
    assert system.other_gateway.http.post("/v1/generations/hurried/end_thinking").is_success
    script.allow()
    frames += wire.until("done")
    assert thought_of(frames) in ("aaa", "aaaa", "aaaaa")
    assert set(text_of(frames)) == {"a"}


def test_the_command_and_inherited_tokens_outlive_a_worker(cluster, tmp_path):
    family = FAMILIES["gpt-oss"]
    options = {"model": family.save(tmp_path / "model"), "prefill_tokens": 1024}
    first, gateway = cluster.add_worker(**options), cluster.add_gateway()
    begun = family.encode("<|channel|>analysis<|message|>abc")
    script = cluster.script(*begun, "d" * 80)
    asked = {"messages": ask(script.prompt), "json_schema": {"const": {"a": 1}}}
    asked["logit_bias"] = {str(*family.encode("<|end|>")): -100}
    with gateway.wire() as wire:
        wire.generate(id="cut", **asked, max_tokens=len(begun) - 1)
        script.allow(len(begun))
        wire.send("generate", id="x", **asked, continue_from={"id": "cut"})
        frames = wire.until("token", len(begun))
        assert gateway.http.post("/v1/generations/x/end_thinking").is_success
        script.allow(len(begun) + 5)
        frames += wire.until("token", 5)  # so the end of the thought is half written
        first.kill()
        wait_for(lambda: not cluster.info(first))
        script.allow()
        cluster.add_worker(**options)
        frames += wire.until("done")
    assert thought_of(frames) in ("abc", "abcd", "abcdd")
    assert (json.loads(text_of(frames)), frames[-1]["finish_reason"]) == ({"a": 1}, "eos_token")
    assert frames[-1]["usage"]["completion_tokens"] == len(ids_of(frames)) - (len(begun) - 1)


def test_a_strict_call_that_breaks_its_schema_is_no_success(system, wire):
    tags = {"type": "array", "uniqueItems": True}
    tools = [{"function": {"name": "f", "strict": True, "parameters": {"properties": {"a": tags}}}}]
    for value, finish in (("[1, 2]", "eos_token"), ("[1, 1]", "constraint_violation")):
        call = f'<tool_call>\n{{"name": "f", "arguments": {{"a": {value}}}}}\n</tool_call>'
        frames = wire.generate(messages=ask(system.script(call).prompt), tools=tools)
        assert frames[-1]["finish_reason"] == finish
        assert frames[-1]["usage"]["completion_tokens"] == len(ids_of(frames))
        assert seqs_of(frames) == list(range(len(frames)))


def test_a_continuation_that_never_began_passes_on_what_it_took_over(system, wire):
    asked = {"prompt": "Once", "temperature": 1, "ignore_eos": True, "max_tokens": 4}
    first = wire.generate(id="root", seed=1, **asked)
    wire.send("stop", id="unbegun")  # it overtakes its generate
    wire.until("error")
    assert not ids_of(wire.generate(id="unbegun", seed=2, continue_from={"id": "root"}, **asked))
    ids = ids_of(wire.generate(continue_from={"id": "unbegun"}, **asked))
    assert (ids[:4], len(ids)) == (ids_of(first), 8)
