"""What an operator sets and sees: the admin routes, `ps`, `stop`, aliases and keys' policies."""

import json
from collections import Counter

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.commands import tokenwire
from tests.support.teams import complete, mint, start, using
from tokenwire.bus import keys

ROUTE = "/v1/admin/generations"
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b<b>[red]:smile:\u202e\n"
KEYS = """
ops = { keys = ["ops"], operator = true }
books = { keys = ["books"], admin = true }
a = { keys = ["a"] }
b = { keys = ["b"] }
c = { keys = ["c"] }
short = { keys = ["short"], max_tokens = 5 }
long = { keys = ["long"], max_tokens = 100_000 }
named = { keys = ["named"], user_is_subject = true, models = ["tiny"] }
"""


@pytest.fixture(scope="module")
def _pool(tmp_path_factory, model_folder):
    with Cluster(tmp_path_factory.mktemp("admin"), model_folder()) as pool:
        (pool.folder / "keys.toml").write_text(KEYS)
        pool.gateway = pool.add_gateway(keys_file=pool.folder / "keys.toml")
        for name in ("one", "two"):
            pool.add_worker(name=name, max_batch=15, aliases="gpt-4o,claude-*,both")
        yield pool


@pytest.fixture
def pool(_pool):
    yield _pool
    _pool.clear()
    assert "Traceback" not in _pool.gateway.output


def command(pool, *arguments, key="ops"):
    return tokenwire(*arguments, url=pool.gateway.url, api_key=key)


def listed(pool, *flags):
    return json.loads(command(pool, "ps", "--json", *flags).out)["data"]


def test_ps_names_every_reply_and_stop_ends_one_key_s(pool):
    prompt = pool.script("a", endless=True).prompt
    wanted = {(f"r{n}", key, f"user{n % 2}") for key in "abc" for n in range(10)}
    for id, key, subject in wanted:
        start(pool.gateway, key, prompt, id=id, subject=subject, max_tokens=2000).raise_for_status()
    wait_for(lambda: all(each["completion_tokens"] for each in listed(pool)))
    rows = listed(pool)
    assert {(each["id"], each["key"], each["subject"]) for each in rows} == wanted
    assert Counter(each["worker"] for each in rows) == {"one": 15, "two": 15}
    assert prompt not in json.dumps(rows)
    table = [line.split() for line in command(pool, "ps").out.splitlines()[2:]]
    assert {tuple(cells[:3]) for cells in table} == wanted
    assert all(cells[3:5] == ["tiny", "running"] and int(cells[-1]) for cells in table)
    assert len(listed(pool, "--key", "a", "--subject", "user0")) == 5
    assert len(listed(pool, "--subject", "user0")) == 15
    assert "--limit shows more" in command(pool, "ps", "--limit", 7).err

    assert command(pool, "stop", "--key", "b").out == "stopped 10\n"
    wait_for(lambda: Counter(each["key"] for each in listed(pool)) == {"a": 10, "c": 10})
    assert pool.record("r1", "b:user1")["finish_reason"] == "user_stopped"
    assert command(pool, "stop", "--key", "a", "--id", "r3").out == "stopped 1\n"
    assert command(pool, "stop", "--key", "c", "--subject", "user1").out == "stopped 5\n"
    wait_for(lambda: len(listed(pool)) == 14)
    assert command(pool, "stop", "--model", "other").out == "stopped 0\n"
    assert command(pool, "stop", "--model", "claude-3").out == "stopped 14\n"


def test_pages_cover_every_state_and_a_stop_reaches_all_choices(pool):
    prompt = pool.script("a", gated=True).prompt
    for n in range(33):
        start(pool.gateway, "a", prompt, id=f"p{n}").raise_for_status()
    wait_for(lambda: len(listed(pool, "--state", "running")) == 30)
    query, rows = {"limit": 4}, []
    while query.get("after", True):
        page = pool.gateway.http.get(ROUTE, params=query, headers=using("ops")).json()
        rows, query["after"] = rows + page["data"], page["next"]
    assert [each["state"] for each in rows] == ["running"] * 30 + ["queued"] * 3
    assert len({each["id"] for each in rows}) == 33
    assert command(pool, "stop", "--key", "a").out == "stopped 33\n"
    assert not listed(pool, "--state", "queued")


def test_a_subject_stays_text(pool):
    start(pool.gateway, "a", pool.script("a", endless=True).prompt, subject=HOSTILE, max_tokens=999)
    table = command(pool, "ps").out
    assert json.dumps(HOSTILE) in table and len(table.splitlines()) == 3
    assert [each["subject"] for each in listed(pool)] == [HOSTILE]
    assert command(pool, "stop", "--key", "a", "--subject", HOSTILE).out == "stopped 1\n"


def test_only_an_operator_s_key_is_let_in(pool):
    http = pool.gateway.http
    for credential in ("a", "books", mint(pool.gateway, "ops", "ann")):
        assert http.get(ROUTE, headers=using(credential)).status_code == 403
        stop = http.post(f"{ROUTE}/stop", json={"key": "a"}, headers=using(credential))
        assert stop.status_code == 403
    assert http.get(ROUTE).status_code == 401
    assert "operator = true" in command(pool, "ps", key="books").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stop"], "give key or model"),
        (["stop", "--id", "x", "--model", "tiny"], "key: required with subject or id"),
        (["ps", "--state", "done"], "state: "),
    ],
)
def test_a_wrong_selection_is_refused(pool, arguments, message):
    ran = command(pool, *arguments)
    assert ran.code == 1 and message in ran.err


def test_with_no_keys_only_a_caller_on_loopback_is_let_in(system):
    start(system.gateway, "any", system.script("a", endless=True).prompt, id="mine", max_tokens=999)
    proxied = system.gateway.http.get(ROUTE, headers={"X-Forwarded-For": "127.0.0.1"})
    assert proxied.status_code == 403
    assert "mine" in tokenwire("ps", url=system.gateway.url).out
    assert tokenwire("stop", "--id", "mine", url=system.gateway.url).out == "stopped 1\n"


def test_a_key_s_max_tokens_is_the_most_and_the_default(pool):
    def length(key, **fields):
        return complete(pool.gateway, key, **fields).json()["usage"]["completion_tokens"]

    assert [length("short", max_tokens=asked) for asked in (None, 3, 32_000)] == [5, 3, 5]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "n": 2}
    answer = pool.gateway.http.post("/v1/chat/completions", json=chat, headers=using("short"))
    assert [choice["finish_reason"] for choice in answer.json()["choices"]] == ["length"] * 2
    assert answer.json()["usage"]["completion_tokens"] == 10
    # A limit beyond the context refuses nothing that would run without it.
    chat = {"messages": [{"role": "user", "content": pool.script("red").prompt}]}
    answer = pool.gateway.http.post("/v1/chat/completions", json=chat, headers=using("long"))
    assert answer.json()["choices"][0]["message"]["content"] == "red"


def test_an_alias_is_answered_and_counted_under_the_served_name(pool):
    for alias in ("gpt-4o", "claude-sonnet-9"):
        assert complete(pool.gateway, "named", model=alias).json()["model"] == "tiny"
    assert complete(pool.gateway, "a", model="gpt-4").status_code == 404
    usage = pool.gateway.http.get("/v1/usage", headers=using("named")).json()["data"]
    assert {row["model"] for row in usage} == {"tiny"}
    other = pool.add_worker(served_name="claude-own", aliases="both")
    try:
        wait_for(lambda: complete(pool.gateway, "a", model="both").status_code == 400)
        assert "both claude-own and tiny" in complete(pool.gateway, "a", model="both").text
        assert complete(pool.gateway, "a", model="claude-own").json()["model"] == "claude-own"
    finally:
        other.kill()
        wait_for(lambda: not pool.info(other))


def test_a_key_may_let_the_user_field_name_its_end_users(pool):
    def owners(key, **fields):
        id = complete(pool.gateway, key, model="tiny", user="ann", **fields).json()["id"]
        name = "a" if key == "a" else "named"
        return [end for end in ("", ":ann", ":bob") if pool.record(id, name + end)]

    assert (owners("named"), owners("a")) == ([":ann"], [""])
    assert owners("named", subject="bob") == owners(mint(pool.gateway, "named", "bob")) == [":bob"]


def test_a_background_reply_is_kept_for_a_day(pool):
    start(pool.gateway, "c", id="night", model="tiny")
    wait_for(lambda: pool.record("night", "c")["state"] == "done")
    body = {"input": "Hi", "max_output_tokens": 16, "background": True, "model": "tiny"}
    response = pool.gateway.http.post("/v1/responses", json=body, headers=using("c")).json()["id"]
    wait_for(lambda: pool.record(response, "c")["state"] == "done")
    plain = complete(pool.gateway, "c", model="tiny").json()["id"]
    for id, seconds in (("night", 86_400), (response, 86_400), (plain, 600)):
        for prefix in (keys.RECORD, keys.LOG):
            assert seconds - 60 < pool.redis.client.ttl(prefix + keys.address("c", id)) <= seconds
