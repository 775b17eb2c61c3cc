import asyncio
import itertools
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import anthropic
import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.cluster import TOKENWIRE, environment, wait_for
from tests.support.ports import free_port
from tests.support.teams import SECRET, complete, log_lines, metric, mint, start, using
from tests.support.wire import seqs_of
from tokenwire.errors import SetupError
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.access import tokens
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.access.policy import Claims

SHOP = f"""# The shop
[shop]
keys = ["hidden-1", "hidden-2"]
models = ["tiny"]
tokens_per_day = 50_000_000
weight = 2
webhook = {{ url = "https://shop.example/hooks", secret = "{SECRET}" }}

[shop.per_user]
max_open = 2
"""
_versions = itertools.count()


def load(folder, content):
    path = Path(folder, "keys.toml")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Authenticator(GatewaySettings(keys_file=path, api_keys="env:hidden-0"))


@pytest.mark.parametrize("content", [SHOP, "\ufeff" + SHOP.replace("\n", "\r\n"), SHOP.rstrip()])
def test_the_file_reads_the_same_however_it_was_saved(tmp_path, content):
    keys = load(tmp_path, content)
    account = keys.identify("hidden-2").acting_as("ann").account
    assert (
        account.key,
        account.weight,
        account.key_limits.tokens_per_day,
        account.user_limits.max_open,
    ) == ("shop", 2, 50_000_000, 2)
    assert keys.webhooks["shop"].secret == b"the secret of the receiver"
    assert keys.identify("hidden-0").key == "env"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SHOP.replace("weight", "wieght"), "[shop] wieght: unknown field; did you mean weight?"),
        (SHOP.replace("keys", "key"), "[shop] key: unknown field; did you mean keys?"),
        (
            SHOP.replace("max_open", "maxopen"),
            "[shop] per_user.maxopen: unknown field; did you mean max_open?",
        ),
        (SHOP.replace("url", "uri"), "[shop] webhook.uri: unknown field; did you mean url?"),
        (SHOP.replace("https://", ""), "[shop] webhook.url: "),
        (SHOP.replace(SECRET, "hidden"), "[shop] webhook.secret: must be whsec_"),
        (SHOP.replace(SECRET, "whsec_hidden!"), "[shop] webhook.secret: must be whsec_"),
        (SHOP.replace("max_open = 2", "max_open = 0"), "[shop] per_user.max_open: "),
        (SHOP.replace("weight = 2", "weight = nan"), "[shop] weight: "),
        (SHOP.replace("hidden-2", "hidden 2"), "[shop] keys: each must be ASCII"),
        (SHOP.replace("hidden-2", "hidden-0"), "[shop] repeats a key of env"),
        (SHOP.replace("[shop", "[env"), "[env] is also a name in TOKENWIRE_API_KEYS"),
        (SHOP.replace("[shop", '["shop:ann"'), "table 1: a name may not"),
        (SHOP[: SHOP.index("-2")], "not valid TOML"),
        ("[shop]\nkeys = " + "[" * 5000, "not valid TOML"),
        ('[shop]\nkeys = "hidden"', "[shop] keys: Input should be a valid list"),
        ("[shop]", "[shop] keys: Field required"),
        (SHOP.replace("weight", "colour"), "[shop] colour: unknown field"),
        (SHOP.replace("weight", "hidden-3"), "[shop] has an unknown field that may be a key"),
        ('hidden = "shop"', "entry 1 is no table"),
        (SHOP.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda each: each[:30] if len(each) < 90 else "",
)
def test_a_wrong_file_is_refused_by_its_place(tmp_path, content, message):
    with pytest.raises(SetupError) as refusal:
        load(tmp_path, content)
    assert message in str(refusal.value) and "hidden" not in str(refusal.value)


def follow(keys, monkeypatch, contents):
    """Let `keys` find each of `contents` in its file, one for each look."""

    def read(path):
        if not contents:
            raise asyncio.CancelledError
        return contents.pop(0)

    monkeypatch.setattr("tokenwire_gateway.access.keys.read_toml", read)
    monkeypatch.setattr("tokenwire_gateway.access.keys.RELOAD_INTERVAL", 0.02)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(keys.reload_forever(Path("keys.toml")))


def test_the_start_of_a_file_being_written_is_not_taken_though_it_parses(tmp_path, monkeypatch):
    keys = load(tmp_path, SHOP)
    caller = keys.identify("hidden-1")
    follow(keys, monkeypatch, [SHOP, "", "# The shop\n", SHOP, SHOP])
    assert not caller.revoked.is_set()


def test_hundreds_of_new_keys_work_at_once_and_are_hashed_off_the_event_loop(tmp_path, monkeypatch):
    keys, threads, derive = load(tmp_path, SHOP), [], tokens.signing_key
    caller = keys.identify("hidden-1")
    monkeypatch.setattr(
        tokens,
        "signing_key",
        lambda *given: threads.append(threading.current_thread()) or derive(*given),
    )
    many = "".join(f'[team{number}]\nkeys = ["key{number}"]\n' for number in range(300))
    follow(keys, monkeypatch, [SHOP + many] * 2 + [many] * 2)
    assert caller.revoked.is_set() and 0 < len(threads) < 300
    assert threading.main_thread() not in threads
    new = [keys.identify(f"key{number}").api_key for number in range(300)]
    unhashed = next(key for key in new if key.signing_key is None)
    elsewhere = replace(unhashed)  # as another gateway has it
    assert keys.identify(tokens.mint(elsewhere, "ann", 2**40, Claims())).key == unhashed.name


def test_a_gateway_does_not_start_on_a_wrong_file(teams, tmp_path):
    (tmp_path / "keys.toml").write_text(SHOP.replace("weight", "wieght"))
    env = environment(keys_file=tmp_path / "keys.toml", redis_url=teams.redis.url, port=free_port())
    result = subprocess.run(
        [*TOKENWIRE, "gateway"], env=env, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 2 and "wieght" in result.stderr and "Traceback" not in result.stderr


def swap_in(teams, text):
    """As Kubernetes changes a mounted secret."""
    version, link = teams.folder / f"keys-{next(_versions)}.toml", teams.folder / "link"
    version.write_text(text)
    link.symlink_to(version)
    link.replace(teams.keys_file)


def answers(teams, credential):
    return {
        each.http.get("/v1/models", headers=using(credential)).status_code
        for each in teams.gateways
    }


def test_changes_take_hold_on_every_gateway_and_disturb_no_other_stream(teams):
    gone, slowed = '[gone]\nkeys = ["gone-key"]\n', '[slowed]\nkeys = ["slowed-key"]\n'
    swap_in(teams, teams.keys_text + gone + slowed)
    wait_for(
        lambda: answers(teams, "gone-key") == answers(teams, "slowed-key") == {200}, interval=0.1
    )
    token, script = mint(teams.gateway, "gone-key", "ann"), teams.script("a", endless=True)
    first, second = teams.gateways

    def is_limited(wire):
        wire.send("generate", prompt="Hi", max_tokens=1)
        while (frame := wire.receive())["type"] not in ("done", "error"):
            pass
        return frame.get("code") == "rate_limited"

    def load_until_told(gateway):
        with gateway.wire(additional_headers=using("plain-key")) as wire:
            while not told:
                frames = wire.generate(prompt=script.prompt, max_tokens=30)
                assert (
                    seqs_of(frames) == list(range(33))
                    and frames[-1]["finish_reason"] == "max_length"
                )

    told = False
    with (
        ThreadPoolExecutor() as threads,
        first.wire(additional_headers=using(token)) as doomed,
        second.wire(additional_headers=using("slowed-key")) as limited,
    ):
        loads = [threads.submit(load_until_told, gateway) for gateway in teams.gateways * 2]
        try:
            assert not is_limited(limited) and not is_limited(limited) and not is_limited(doomed)
            began = time.monotonic()
            swap_in(
                teams,
                teams.keys_text
                + '[new]\nkeys = ["new-key"]\n'
                + slowed
                + "requests_per_minute = 1\n",
            )
            wait_for(lambda: answers(teams, "new-key") == {200}, interval=0.1)
            print(f"in force after {time.monotonic() - began:.1f} s")
            assert answers(teams, "gone-key") == answers(teams, token) == {401}
            assert doomed.until("error")[-1]["code"] == "unauthorized"
            with pytest.raises(ConnectionClosed) as closed:
                doomed.receive()
            assert closed.value.rcvd.code == 4401
            assert [is_limited(limited), is_limited(limited)] == [False, True]
        finally:
            told = True
        for each in loads:
            each.result()


def test_a_half_written_file_changes_nothing_and_an_empty_one_locks_everyone_out(teams):
    earlier = len(log_lines(teams.gateway, level="error"))
    swap_in(teams, teams.keys_text[: teams.keys_text.index("-key-2")])
    wait_for(lambda: all(metric(each, "keys_file_error") for each in teams.gateways), interval=0.1)
    assert answers(teams, "open-key") == {200}
    try:
        swap_in(teams, "")
        wait_for(lambda: answers(teams, "open-key") == {401}, interval=0.1)
        assert teams.gateway.http.get("/v1/models").status_code == 401
        assert answers(teams, "env-key") == {200}
        assert metric(teams.gateway, "keys_file_error") == 0
        (line,) = log_lines(teams.gateway, level="error")[earlier:]
        assert "keys.toml: not valid TOML" in line["message"]
    finally:
        swap_in(teams, teams.keys_text)
        wait_for(
            lambda: answers(teams, "boss-key") == answers(teams, "stuck-key") == {200}, interval=0.1
        )


def test_a_keys_rate_holds_over_all_its_users_and_gateways(teams):
    turns = zip(itertools.cycle(teams.gateways), ["ann", "ann", "ann", "bob", "eve", None])
    results = [start(gateway, "rated-key", subject=subject) for gateway, subject in turns]
    assert [each.is_success for each in results] == [True, True, False, True, False, False]
    assert "this user is over its limit of 2" in results[2].text
    assert results[4].status_code == 429 and "this key is over its limit of 3" in results[4].text
    assert 0 < int(results[4].headers["retry-after"]) <= 20
    assert "x-should-retry" not in results[4].headers


def test_a_keys_open_generations_are_counted_over_all_its_users_and_gateways(teams):
    script = teams.script("a", gated=True)
    turns = zip(itertools.cycle(teams.gateways), ["ann", "ann", "ann", "bob", "eve"])
    results = [
        start(gateway, "open-key", script.prompt, subject=subject) for gateway, subject in turns
    ]
    assert [each.is_success for each in results] == [True, True, False, True, False]
    assert "this user has 2" in results[2].text and "this key has 3" in results[4].text
    assert complete(teams.gateway, "open-key", n=4).status_code == 400
    script.allow()
    wait_for(lambda: complete(teams.gateway, "open-key", n=3).is_success)


def test_a_spent_budget_says_when_it_resets(teams):
    first, second = teams.gateways
    wait_for(lambda: time.time() % 86400 < 86400 - 90, timeout=100)  # or it would soon be renewed
    # A reply that has begun is finished, though it passes the budget.
    assert (
        complete(first, "budget-key", subject="ann", max_tokens=20).json()["usage"][
            "completion_tokens"
        ]
        == 20
    )
    refusals = [complete(second, "budget-key", subject="ann")]
    assert complete(second, "budget-key", subject="bob", max_tokens=8).is_success
    refusals.append(complete(first, mint(first, "budget-key", "eve")))
    midnight = time.strftime("%Y-%m-%dT00:00:00Z", time.gmtime(time.time() + 86400))
    for refusal, whose in zip(
        refusals, ["this user has used its 10", "this key has used its 30"], strict=True
    ):
        assert refusal.status_code == 429 and whose in refusal.text and midnight in refusal.text
        assert int(refusal.headers["retry-after"]) == pytest.approx(
            86400 - time.time() % 86400, abs=60
        )
        assert refusal.headers["x-should-retry"] == "false"

    with (
        anthropic.Anthropic(base_url=first.url, api_key="budget-key") as client,
        pytest.raises(anthropic.RateLimitError, match=midnight) as raised,
    ):
        client.messages.create(
            model="tiny", max_tokens=1, messages=[{"role": "user", "content": "Hi"}]
        )
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"
    assert wait_for(lambda: log_lines(first, request_id=raised.value.request_id, status=429))
