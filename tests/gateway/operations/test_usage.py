import csv
import io
import json
import subprocess
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.cluster import TOKENWIRE, environment
from tests.support.teams import complete, metric, mint, using
from tokenwire.bus import keys

KINDS = ("prompt_tokens", "cached_tokens", "completion_tokens")
SUBJECTS = [
    "=1+1",
    "+1",
    "-1",
    "@a",
    "\t=1",
    "'quoted",
    'a,"b"\nc',
    "ann",
    "ann2",
    "ann\x00x",
    "a/b:c",
    "\x1b[2J",
    "Åsa 😀",
]


def usage(gateway, credential, **query):
    # From yesterday, in case midnight has just passed.
    query = {"from": str(datetime.now(UTC).date() - timedelta(1)), **query}
    answer = gateway.http.get("/v1/usage", params=query, headers=using(credential))
    assert answer.status_code == 200, answer.text
    return answer.json()


def test_usage_is_the_sum_of_the_done_events_however_each_ended(teams):
    endless, failing = (
        teams.script("a", endless=True),
        teams.script("a", "b", fault="raise", fault_at=1),
    )
    with teams.gateway.wire(additional_headers=using("counted-key")) as wire:
        asked = {"id": "twice", "prompt": "A prompt of some length. " * 4, "max_tokens": 3}
        dones = [wire.generate(**asked)[-1], wire.generate(**asked | {"id": "cached"})[-1]]
        assert wire.generate(**asked)[-1] == dones[0]  # a replay
        dones.append(wire.generate(prompt=failing.prompt)[-1])
        wire.send("generate", id="stopped", prompt=endless.prompt)
        wire.until("token", 2)
        wire.send("stop", id="stopped")
        dones.append(wire.until("done")[-1])
    assert [done["finish_reason"] for done in dones[2:]] == ["error", "user_stopped"]
    assert teams.gateway.http.delete(
        "/v1/generations/twice", headers=using("counted-key")
    ).is_success
    counted = teams.gateway.http.post(
        "/v1/responses/input_tokens", json={"input": "Hi"}, headers=using("counted-key")
    )
    assert counted.json()["input_tokens"] > 0

    expected = {kind: sum(done["usage"][kind] for done in dones) for kind in KINDS}
    assert all(expected.values())
    rows = usage(teams.gateways[1], "counted-key")["data"]
    assert {(row["key"], row["subject"], row["model"]) for row in rows} == {
        ("counted", None, "tiny")
    }
    assert {name: sum(row[name] for row in rows) for name in (*KINDS, "requests")} == expected | {
        "requests": 4
    }
    for kind, tokens in expected.items():
        series = (
            f'key_tokens_total{{key="counted",kind="{kind.removesuffix("_tokens")}",model="tiny"}}'
        )
        assert metric(teams.gateways[1], series) == tokens
    for prefix in (keys.USAGE, keys.ROWS):
        lives = [
            teams.redis.client.ttl(name) / 86400 for name in teams.redis.client.keys(prefix + "*")
        ]
        assert lives and all(89 < days <= 91 for days in lives)


@pytest.fixture(scope="module")
def subjects(_standing_teams):
    for subject in SUBJECTS:
        assert complete(_standing_teams.gateway, "paged-key", subject=subject).status_code == 200
    assert complete(_standing_teams.gateway, "env-key", subject="ann").status_code == 200


def test_each_caller_pages_through_its_own_rows(teams, subjects):
    gateway, pages = teams.gateway, [usage(teams.gateway, "paged-key", limit=5)]
    while pages[-1]["has_more"]:
        pages.append(usage(gateway, "paged-key", limit=5, after=pages[-1]["next"]))
    assert [len(page["data"]) for page in pages] == [5, 5, 3]
    assert Counter(row["subject"] for page in pages for row in page["data"]) == Counter(SUBJECTS)

    token = mint(gateway, "paged-key", "ann")
    for query in ({}, {"after": usage(gateway, "boss-key", limit=1)["next"]}):
        assert [(row["key"], row["subject"]) for row in usage(gateway, token, **query)["data"]] == [
            ("paged", "ann")
        ]
    assert [row["subject"] for row in usage(gateway, "paged-key", subject="a/b:c")["data"]] == [
        "a/b:c"
    ]
    assert {"paged", "env"} <= {row["key"] for row in usage(gateway, "boss-key")["data"]}
    assert usage(gateway, mint(gateway, "boss-key", "ann"))["data"] == []
    assert usage(gateway, "paged-key", **{"from": "0001-01-01", "to": "2001-01-01"})["data"] == []
    assert len(
        usage(gateway, "paged-key", **{"from": "0001-01-01", "to": "9999-12-31"})["data"]
    ) == len(SUBJECTS)


@pytest.mark.parametrize(
    "query",
    [
        {"from": "today"},
        {"to": "2030-02-30"},
        {"from": "2030-01-02", "to": "2030-01-01"},
        {"after": "é"},
        {"after": "abcd"},
        {"limit": 0},
        {"key": "paged"},
        {"form": "2030-01-01"},
    ],
)
def test_a_bad_query_is_named(teams, query):
    answer = teams.gateway.http.get("/v1/usage", params=query, headers=using("paged-key"))
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, next(iter(query)))


def test_the_command_keeps_subjects_as_text(teams, subjects):
    def run(*flags):
        yesterday = str(datetime.now(UTC).date() - timedelta(1))
        command = [*TOKENWIRE, "usage", "--url", teams.gateway.url, "--from", yesterday, *flags]
        return subprocess.run(
            command, env=environment(api_key="paged-key"), capture_output=True, check=True
        ).stdout.decode()

    rows = list(csv.DictReader(io.StringIO(run("--csv"), newline="")))
    assert {row["subject"] for row in rows} == {"'" + each for each in SUBJECTS[:6]} | set(
        SUBJECTS[6:]
    )
    assert {(row["key"], row["requests"], row["completion_tokens"]) for row in rows} == {
        ("paged", "1", "2")
    }
    assert {row["subject"] for row in json.loads(run("--json"))["data"]} == set(SUBJECTS)
    table = run()
    assert "completion_tokens" in table and "Åsa" in table and "\x1b" not in table
