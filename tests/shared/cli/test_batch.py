import json
import threading

import pytest

from tests.support.cluster import TOKENWIRE, Process, environment, wait_for
from tests.support.commands import tokenwire
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.teams import using
from tokenwire.bus import keys


def line(id, url="/v1/completions", **body):
    body = body or {"prompt": "Hi", "max_tokens": 2}
    return json.dumps({"custom_id": id, "method": "POST", "url": url, "body": body}) + "\n"


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def results(path):
    rows = [json.loads(text) for text in path.read_text().splitlines()]
    assert len({row["custom_id"] for row in rows}) == len(rows)
    return {row["custom_id"]: row["response"] for row in rows}


def test_every_route_and_a_refusal(system, files):
    prompt = system.script("red").prompt
    messages = [{"role": "user", "content": prompt}]
    text = "".join(
        [
            line("chat", "/v1/chat/completions", messages=messages),
            line("text\u2028é", prompt=prompt),
            "\n",
            line("response", "/v1/responses", input=prompt),
            line("message", "/v1/messages", messages=messages, max_tokens=9),
            line("count", "/v1/messages/count_tokens", messages=messages),
            line("own", "/v1/generations", prompt=prompt, subject="ann"),
            line("unknown", prompt=prompt, model="gpt-9"),
            line("half", prompt="\ud800"),
        ]
    )
    files[0].write_text("\ufeff" + text.replace("\n", "\r\n"))
    ran = tokenwire("batch", *files, url=system.gateway.url)
    assert "2 failed" in ran.code and "line 8: HTTP 404" in ran.err and "8/8 done" in ran.err
    found = results(files[1])
    body = {id: each["body"] for id, each in found.items()}
    assert body["chat"]["choices"][0]["message"]["content"] == "red"
    assert body["text\u2028é"]["choices"][0]["text"] == body["own"]["text"] == "red"
    assert body["response"]["output"][0]["content"][0]["text"] == "red"
    assert body["message"]["content"][0]["text"] == "red"
    assert body["count"]["input_tokens"] == body["chat"]["usage"]["prompt_tokens"]
    assert (found["unknown"]["status_code"], found["half"]["status_code"]) == (404, 400)
    assert system.record(body["chat"]["id"], ":batch") and found["chat"]["request_id"]
    before = files[1].read_bytes()
    assert "2 failed" in tokenwire("batch", *files, url=system.gateway.url).code
    assert files[1].read_bytes() == before


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("{", "each line must be one JSON object"),
        ("[]", "each line must be one JSON object"),
        pytest.param("[" * 100_000, "each line must be one JSON object", id="deep"),
        (line("first"), "line 1 has the same custom_id"),
        (line(7), "custom_id must be a string"),
        (line("b", "/v1/tokens"), "url must be one of"),
        (line("b").replace("POST", "GET"), "method must be POST"),
        (line("b", stream=True), "body.stream can't be set"),
        ('{"custom_id": "b", "url": "/v1/completions"}', "body must be an object"),
        ('"é"', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_sent(files, bad, message):
    files[0].write_text(line("first") + "\n" + bad, encoding="latin-1")
    ran = tokenwire("batch", *files, url=f"127.0.0.1:{free_port()}")
    assert ran.code == 2 and f"in.jsonl, line 3: {message}" in ran.err
    assert not files[1].exists()


@pytest.mark.parametrize("other", [line("a"), line("a").strip(), "notes"])
def test_another_file_is_not_taken_for_the_output(files, other):
    files[0].write_text(line("a"))
    files[1].write_text(other)
    assert "line 1: not a batch's result" in tokenwire("batch", *files, url="127.0.0.1:1").err
    assert files[1].read_text() == other


def test_a_killed_run_is_finished_by_the_next(system, files):
    held = system.script("red", gated=True)
    ids = [f"r{n}" for n in range(40)]
    files[0].write_text("".join(map(line, ids[:20])))
    assert not tokenwire("batch", *files, url=system.gateway.url).code
    with files[0].open("a") as file:
        file.writelines(line(id, prompt=held.prompt) for id in ids[20:])
    command = [*TOKENWIRE, "batch", *files, "--url", system.gateway.url]
    first = Process(command, files[0].with_name("log"), environment())
    try:
        first.wait_until(lambda: len(system.open_addresses()) == 11)  # for 8 slots
        assert "another `tokenwire batch`" in tokenwire("batch", *files, url=system.gateway.url).err
    finally:
        first.kill()
    held.allow()
    whole = files[1].read_bytes()
    for cut in (30, 1):  # in a line, and just before its end
        files[1].write_bytes(whole[:-cut])
        assert not tokenwire("batch", *files, url=system.gateway.url).code
        assert sorted(results(files[1])) == sorted(ids)
        assert files[1].read_bytes().startswith(b"".join(whole.splitlines(True)[:19]))


def test_a_live_chat_of_the_same_key_displaces_it(system, files):
    endless = system.script("a", endless=True).prompt
    files[0].write_text("".join(line(f"r{n}", prompt=endless, max_tokens=2000) for n in range(20)))
    command = [*TOKENWIRE, "batch", *files, "--url", system.gateway.url]
    batch = Process(command, files[0].with_name("log"), environment())
    try:
        batch.wait_until(lambda: system.info(system.worker).busy == 8)
        with system.gateway.client().generate(system.script("red").prompt) as stream:
            assert next(stream).text == "red"
        assert not files[1].read_text()
    finally:
        batch.kill()


def test_refusals_and_an_outage_are_waited_out(system, files):
    gateway, held = system.add_gateway(max_open_per_owner=2), system.script("red", gated=True)
    files[0].write_text("".join(line(f"r{n}", prompt=held.prompt) for n in range(9)))
    proxy, ran = Proxy(gateway.port), []
    url = f"127.0.0.1:{proxy.port}"
    thread = threading.Thread(target=lambda: ran.append(tokenwire("batch", *files, url=url)))
    thread.start()
    try:
        wait_for(lambda: system.redis.client.hget(keys.METRICS, "refused open tiny"))
        proxy.drop()
    finally:
        held.allow()
        thread.join(60)
        proxy.kill()
        gateway.kill()
    assert not ran[0].code and "waiting: " in ran[0].err
    assert [each["status_code"] for each in results(files[1]).values()] == [200] * 9


def test_a_wrong_key_ends_it_with_nothing_written(system, files):
    gateway = system.add_gateway(api_keys="shop:right")
    files[0].write_text(line("a"))
    ran = tokenwire("batch", *files, url=gateway.url, api_key="wrong")
    gateway.kill()
    assert (ran.code, files[1].read_text()) == (1, "") and "unauthorized" in ran.err


def test_an_alias_whose_workers_are_away_is_waited_for(system, files):
    keys_file, held = files[0].with_name("keys.toml"), system.script("red", gated=True)
    keys_file.write_text('shop = { keys = ["shop"], models = ["tiny"] }')
    files[0].write_text("".join(line(id, model="gpt-4o", prompt=held.prompt) for id in "ab"))
    # The alias is known only from the record of a worker that has just left.
    gateway, redis = system.add_gateway(keys_file=keys_file), system.redis.client
    info = system.info(system.worker).model_copy(update={"id": "left", "aliases": ["gpt-4o"]})
    redis.zadd(keys.WORKERS, {"left": system.now() - 1})
    redis.set(keys.WORKER + "left", info.model_dump_json())
    command = [*TOKENWIRE, "batch", *files, "--url", gateway.url, "--parallel", "1"]
    batch = Process(command, files[0].with_name("log"), environment(api_key="shop"))
    try:
        batch.wait_until(system.open_addresses)
        redis.delete(keys.WORKER + "left")
        wait_for(lambda: gateway.http.get("/v1/models/gpt-4o", headers=using("shop")).is_error)
        held.allow()
        batch.wait_until(lambda: "waiting: model: you may not use" in batch.output)
        redis.set(keys.WORKER + "left", info.model_dump_json())
        assert batch.wait() == 0
    finally:
        redis.delete(keys.WORKER + "left")
        batch.kill()
        gateway.kill()
    assert [each["status_code"] for each in results(files[1]).values()] == [200, 200]
