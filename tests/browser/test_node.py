"""The JavaScript client in Node, as the gateway serves it."""

import json
import signal

import pytest

from tests.support.cluster import Process
from tests.support.false_gateway import LASTING_FAULTS, false_gateway
from tests.support.http import CALL, TOOLS
from tests.support.node import node_with_sockets
from tests.support.ports import free_port
from tests.support.proxy import Forwarder

pytestmark = pytest.mark.needs("node")

PRELUDE = """
import assert from "node:assert/strict";
import { Client, TokenwireError } from "./tokenwire.mjs";
const read = async (stream) => {
  const texts = [];
  for await (const token of stream) texts.push(token.text);
  return texts;
};
"""


@pytest.fixture
def node(system, tmp_path):
    """Starts a program whose constants are `given`. It must end by itself, with no failure."""
    (tmp_path / "tokenwire.mjs").write_bytes(system.gateway.http.get("/tokenwire.js").content)
    started = []

    def start(source, **given):
        given.setdefault("url", system.gateway.url)
        constants = f"const {{ {', '.join(given)} }} = {json.dumps(given)};"
        (tmp_path / "main.mjs").write_text(PRELUDE + constants + source)
        started.append(Process([*node_with_sockets(), "main.mjs"], tmp_path / "node.log"))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def succeeds(process):
    assert process.wait(30) == 0, process.output


def test_a_stream_its_parts_and_a_second_viewer(node, system):
    source = """
    const client = new Client({ url: url + "/v1/" });
    assert.deepEqual((await client.models()).map((model) => model.id), ["tiny"]);
    const types = [];
    const onEvent = (event) => "seq" in event && types.push(event.type);
    const stream = client.generate({ prompt, stop: "ENDING", max_tokens: 2 }, { onEvent });
    assert.deepEqual(await read(stream), ["red", " ", "EN"]);
    assert.deepEqual(types, ["accepted", "started", "token", "token", "done"]);
    assert.deepEqual([stream.text, stream.tokenIds], ["red EN", ids]);
    assert.deepEqual([stream.finishReason, stream.usage.completion_tokens], ["max_length", 2]);
    assert.equal((await client.attach(stream.id).finished()).text, "red EN");

    const messages = [{ role: "user", content: calling }];
    const { reasoning, toolCalls } = await client.generate({ messages, tools }).finished();
    assert.equal(reasoning, "Hm");
    assert.equal(toolCalls[0].function.name, "weather");
    assert.deepEqual(JSON.parse(toolCalls[0].function.arguments), { city: "Oslo" });
    """
    script, calling = system.script("red", " EN"), system.script("<think>Hm</think>", CALL)
    succeeds(
        node(source, prompt=script.prompt, ids=script.ids, calling=calling.prompt, tools=TOOLS)
    )


def test_every_way_to_stop(node, system):
    source = """
    const client = new Client({ url });
    const ending = async ({ id }) => (await client.attach(id).finished()).finishReason;

    const stopped = client.generate({ prompt });
    for await (const _ of stopped) await stopped.stop();
    assert.equal(stopped.finishReason, "user_stopped");

    const early = client.generate({ prompt });
    await early.stop();
    assert.equal(early.finishReason, "user_stopped");

    const left = client.generate({ prompt });
    for await (const _ of left) break;
    assert.equal(await ending(left), "user_stopped");

    const controller = new AbortController();
    const { signal } = controller;
    const onEvent = (event) => event.type === "token" && controller.abort();
    const aborted = client.generate({ prompt }, { signal, onEvent });
    await assert.rejects(read(aborted), { name: "AbortError" });
    assert.equal(await ending(aborted), "user_stopped");
    assert.throws(() => client.generate({ prompt }, { signal }), { name: "AbortError" });

    const background = client.generate({ prompt, background: true, max_tokens: 30 });
    for await (const _ of background) break;
    for await (const _ of client.attach(background.id)) break;
    assert.equal(await ending(background), "max_length");
    """
    succeeds(node(source, prompt=system.script("a", endless=True).prompt))


def test_leaving_drops_tokens_that_wait_for_a_slow_reader(node, system):
    source = """
    const client = new Client({ url }), controller = new AbortController();
    const aborted = await client.generate({ prompt }, { signal: controller.signal }).finished();
    controller.abort();
    await assert.rejects(read(aborted), { name: "AbortError" });

    const closed = await client.generate({ prompt }).finished();
    await closed.close();
    await assert.rejects(read(closed), { code: "closed" });
    assert.equal((await closed.finished()).text, "abc");
    """
    succeeds(node(source, prompt=system.script("abc").prompt))


def test_an_abort_takes_effect_before_the_gateway_answers(node, system):
    source = """
    const controller = new AbortController(), { signal } = controller;
    const late = [];
    function onEvent({ type }) {
      if (signal.aborted) late.push(type);
      else if (type === "token") controller.abort();
    }
    const stream = new Client({ url }).generate({ prompt }, { signal, onEvent });
    await assert.rejects(read(stream), { name: "AbortError" });
    assert.equal(stream.finishReason, null);
    await stream.close();
    assert.deepEqual([stream.finishReason, late], ["user_stopped", []]);
    """
    succeeds(node(source, prompt=system.script("a", endless=True).prompt))


def test_closing_before_the_socket_is_open(node, system):
    source = """
    const client = new Client({ url });
    const unsent = client.generate({ prompt });
    await unsent.close();
    await assert.rejects(client.attach(unsent.id).finished(), { code: "not_found" });

    const background = client.generate({ prompt, background: true });
    await background.close();
    const state = async () => (await fetch(`${url}/v1/generations/${background.id}`)).json();
    assert.match((await state()).state, /queued|running/);

    const viewer = client.attach(background.id);
    await Promise.all([viewer.stop(), viewer.close()]);
    assert.equal((await state()).finish_reason, "user_stopped");
    """
    succeeds(node(source, prompt=system.script("a", endless=True).prompt))


def test_models_come_from_the_next_gateway_when_a_proxy_has_none(node):
    source = """
    const { createServer } = await import("node:http");
    const proxy = createServer((_, response) => response.writeHead(502).end());
    await new Promise((listening) => proxy.listen(0, "127.0.0.1", listening));
    const empty = `127.0.0.1:${proxy.address().port}`;
    assert.equal((await new Client({ url: [empty, url] }).models())[0].id, "tiny");
    await assert.rejects(new Client({ url: empty }).models(), /answered 502/);
    proxy.close();
    """
    succeeds(node(source))


def test_failures_throw(node, system):
    source = """
    const client = new Client({ url: [down, url] });
    await assert.rejects(read(client.generate({ prompt, topp: 1 })), /did you mean top_p/);
    await assert.rejects(client.attach("nothing").finished(), { code: "not_found" });
    const failing = client.generate({ prompt });
    await assert.rejects(read(failing), (error) => error instanceof TokenwireError);
    assert.deepEqual([failing.text, failing.finishReason], ["ab", "error"]);
    const other = client.generate({ id: failing.id, prompt: "another" });
    await assert.rejects(other.stop(), { code: "conflict" });
    other.stop(); // as a button's handler would: an unhandled rejection ends the program
    assert.throws(() => client.generate("a bare prompt"), TypeError);

    const nowhere = new Client({ url: down });
    await assert.rejects(read(nowhere.generate({ prompt })), { code: "unavailable" });
    await assert.rejects(nowhere.models(), { code: "unavailable" });
    assert.throws(() => new Client({ url: "ftp://127.0.0.1" }), TypeError);
    """
    prompt = system.script("abc", fault="raise", fault_at=2).prompt
    succeeds(node(source, prompt=prompt, down=f"127.0.0.1:{free_port()}"))


def test_it_leaves_a_frozen_gateway_and_gives_up_on_a_dead_one(node, system):
    source = """
    let sockets = 0;
    class Counted extends WebSocket {
      constructor(url) { super(url); sockets++; }
    }
    const client = new Client({ url: [url, spare], probeAfter: 300, WebSocket: Counted });
    const stream = client.generate({ prompt });
    let impatient, text = "";
    for await (const token of stream) {
      text += token.text;
      if (text === "é") {
        impatient = new Client({ url, reconnectTimeout: 100 }).attach(stream.id, {
          onEvent: (event) => event.type === "attached" && console.log("both watch"),
        });
      }
    }
    assert.deepEqual([text, sockets > 1], ["é日本cdef", true]);
    console.log("resumed");
    await assert.rejects(impatient.finished(), { code: "unavailable" });
    """
    gateway, script = system.add_gateway(), system.script("é", "日本", "cdef", gated=True)
    script.allow(2)
    program = node(source, url=gateway.url, spare=system.gateway.url, prompt=script.prompt)
    program.wait_until(lambda: "both watch" in program.output)
    gateway.signal(signal.SIGSTOP)
    script.allow()
    program.wait_until(lambda: "resumed" in program.output)
    gateway.kill()
    succeeds(program)


def test_tokens_are_renewed_before_they_expire_and_when_refused(node, system, locked):
    source = """
    await assert.rejects(read(new Client({ url }).generate({ prompt })), { code: "unauthorized" });
    for (const token of ["wrong", () => "wrong"]) {
      const refused = new Client({ url, token });
      await assert.rejects(read(refused.generate({ prompt })), { code: "unauthorized" });
      await assert.rejects(refused.models(), { code: "unauthorized" });
    }
    const broken = new Client({ url, token: () => assert.fail("logged out") });
    await assert.rejects(read(broken.generate({ prompt })), /logged out/);

    let calls = 0, sockets = 0, expiry;
    async function token() {
      if (++calls === 1) return "stale";
      const headers = { authorization: `Bearer ${key}`, "content-type": "application/json" };
      const body = JSON.stringify({ subject: "ann", expires_in: 6 });
      const response = await fetch(`${url}/v1/tokens`, { method: "POST", headers, body });
      const minted = await response.json();
      expiry ??= minted.expires_at * 1000;
      return minted.token;
    }
    class Counted extends WebSocket {
      constructor(url) { super(url); sockets++; }
    }
    const stream = new Client({ url, token, WebSocket: Counted }).generate({ prompt });
    for await (const _ of stream) if (Date.now() > expiry + 200) await stream.stop();
    assert.deepEqual([stream.finishReason, calls > 2, sockets], ["user_stopped", true, 2]);
    """
    prompt = system.script("a", endless=True).prompt
    succeeds(node(source, url=locked.url, key=locked.key, prompt=prompt))


@pytest.mark.parametrize("fault", LASTING_FAULTS)
def test_a_lasting_fault_is_reported_in_the_end(node, fault):
    source = """
    const client = new Client({ url, token: () => "key", reconnectTimeout: 500 });
    const error = await read(client.generate({ prompt: "Hello" })).catch((error) => error);
    assert.match(`${error.code}: ${error.message}`, new RegExp(report));
    """
    frames, report = LASTING_FAULTS[fault]
    with false_gateway(frames) as url:
        succeeds(node(source, url=url, report=report))


def test_a_back_end_starts_what_its_user_watches(node, system, locked):
    source = """
    const backEnd = new Client({ url, token: key }), subject = "bob", ids = [];
    for (const n of [0, 1]) ids.push(await backEnd.start({ prompt, chat: "c", metadata: { n }, subject }));
    const bob = new Client({ url, token: () => backEnd.mintToken({ subject, max_tokens: 5 }) });
    assert.equal((await bob.attach(ids[0]).finished()).text, "red");
    assert.equal((await backEnd.attach(ids[0], { subject }).finished()).text, "red");
    assert.deepEqual((await bob.generations({ chat: "c" })).map((each) => each.metadata.n), [1, 0]);
    assert.deepEqual((await backEnd.generations({ subject, limit: 1 })).map((each) => each.id), [ids[1]]);
    assert.deepEqual(await backEnd.generations({ chat: "c" }), []);
    await assert.rejects(bob.start({ prompt, max_tokens: 6 }), { code: "forbidden" });
    assert.throws(() => bob.generate({ prompt, temperature: NaN }), /temperature: is NaN/);

    const [first, second] = [0, 1].map(() => backEnd.generate({ prompt: endless, subject }));
    await first.stop();
    for await (const _ of second) await backEnd.stop(second.id, { subject });
    assert.deepEqual([(await bob.read(first.id)).finish_reason, second.finishReason], ["user_stopped", "user_stopped"]);
    await backEnd.delete(first.id, { subject });
    await assert.rejects(bob.read(first.id), { code: "not_found" });
    """
    prompt, endless = system.script("red").prompt, system.script("a", endless=True).prompt
    succeeds(node(source, url=locked.url, key=locked.key, prompt=prompt, endless=endless))


def test_a_call_does_not_wait_for_ever_on_a_gateway_that_is_silent(node, system):
    source = """
    await assert.rejects(new Client({ url, probeAfter: 50 }).models(), /it does not answer/);
    """
    with Forwarder(lambda: [system.gateway.port]) as line:
        line.hold()
        succeeds(node(source, url=line.url))


def test_continue_fork_and_end_thinking(node, system):
    source = """
    const client = new Client({ url });
    const cut = await client.generate({ prompt, max_tokens: 2 }).finished();
    const longer = await cut.continue().finished();
    assert.deepEqual([longer.text, longer.usage.completion_tokens], ["abcd", 2]);
    assert.equal((await longer.continue({ max_tokens: 9 }).finished()).text, "abcdef");
    assert.equal((await longer.continue({ after: 2, seed: 1 }).finished()).text, "abc");
    const attached = await client.attach(cut.id).finished();
    assert.throws(() => attached.continue(), /give it to continue/);
    assert.equal((await attached.continue({ prompt }).finished()).text, "abcdef");

    const hurried = client.generate({ messages: [{ role: "user", content: thinking }], max_tokens: 60 });
    hurried.endThinking(); // even before it is accepted
    assert.match((await hurried.finished()).text, /zzz/);
    """
    thinking = system.script("<think>", "z" * 99, endless=True)
    succeeds(node(source, prompt=system.script(*"abcdef").prompt, thinking=thinking.prompt))
