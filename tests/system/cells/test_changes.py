"""A cell fails and returns, is added, or is retired."""

import asyncio
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, pairwise

import pytest

from tests.support.cells import states, usage, usage_in, wire_of
from tests.support.cluster import wait_for
from tests.support.commands import tokenwire
from tests.support.teams import complete, metric, start, using
from tests.support.wire import seqs_of, text_of
from tokenwire.bus import keys
from tokenwire.bus.accounts import moving
from tokenwire.bus.server.clients import BlockingClient
from tokenwire.bus.server.failures import RedisUnavailable
from tokenwire.bus.server.primary import TIMEOUT
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.streams.cells.cell import Cell

SHOP = using("shop")


@contextmanager
def down(pool, cell, fault="kill"):
    if fault == "kill":
        cell.redis.kill()
    else:
        cell.redis.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        if fault == "kill":
            cell.redis.start()
        else:
            cell.redis.signal(signal.SIGCONT)
        pool.wait_for_states({cell: "up"})


def arrivals(wire):
    """When each frame came, up to the `done`."""
    times = []
    while wire.receive()["type"] != "done":
        times.append(time.monotonic())
    return times


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_the_other_cells_go_on_and_the_lost_one_finishes_its_streams(pool, fault):
    lost, healthy = pool.cells[1:]
    held, endless = pool.script("abcdef", gated=True), pool.script("abc", endless=True)
    with ExitStack() as stack, ThreadPoolExecutor(16) as threads:
        waiting, running = (stack.enter_context(wire_of(pool.gateway)) for _ in range(2))
        held.allow(2)
        with pool.only(lost):
            # More than a key has places for reading logs.
            for number in range(12):
                waiting.send("generate", id=f"{fault}-{number}", prompt=held.prompt)
            before = waiting.until("accepted", 12)
        with pool.only(healthy):
            running.send("generate", id=fault, prompt=endless.prompt)
            running.until("token")
        times = threads.submit(arrivals, running)

        def timed(number):
            began = time.monotonic()
            headers = SHOP | ({"Idempotency-Key": f"{fault}{number}"} if number % 2 else {})
            body = {"prompt": str(number), "max_tokens": 1}
            pool.gateway.http.post("/v1/completions", json=body, headers=headers).raise_for_status()
            return time.monotonic() - began

        with down(pool, lost, fault):
            failed_at = time.monotonic()
            first = threads.map(timed, range(12))
            assert pool.gateways[1].generation(fault, headers=SHOP)["state"] == "running"
            read_in, first = time.monotonic() - failed_at, max(first)
            pool.wait_for_states({lost: "down"})
            numbers, later = count(12), 0
            # By then a silent subscription is given up, and its viewers all want to read logs.
            while time.monotonic() < failed_at + (3.5 * TIMEOUT if fault == "freeze" else 1):
                later = max(later, timed(next(numbers)))
            running.send("stop", id=fault)
            gap = max(b - a for a, b in pairwise(times.result()))
            held.allow()
        print(f"{fault}: gap {gap:.2f} s, read {read_in:.2f}, first {first:.2f}, later {later:.2f}")
        # None waited for the lost Redis. The first burst may once, and its time says more about
        # what else runs on these cores, so it only has to succeed while the cell is down.
        assert max(gap, read_in, later) < 0.9 * TIMEOUT
        frames = before + waiting.until("done", 12)
    for number in range(12):
        own = [frame for frame in frames if frame["id"] == f"{fault}-{number}"]
        assert text_of(own) == "abcdef" and seqs_of(own) == list(range(len(own)))


def test_what_a_down_cell_may_hold_is_unavailable_and_never_missing(pool):
    lost, http = pool.cells[1], pool.gateway.http
    prompt = pool.script("abc", endless=True).prompt
    with pool.only(lost):
        id = start(pool.gateway, "shop").json()["id"]
        for _ in range(4):  # the last is refused, and learns of the other three
            answer = start(pool.gateway, "open", prompt, max_tokens=None)
    assert answer.status_code == 429
    wait_for(lambda: pool.gateway.generation(id, headers=SHOP)["state"] == "done")
    counted = metric(pool.gateway, 'tokens_total{kind="prompt",model="tiny"}')
    with down(pool, lost):
        newcomer = pool.add_gateway()
        pool.wait_for_states({lost: "down"})
        for gateway in (pool.gateway, newcomer):
            for path in (f"generations/{id}", "generations", "usage", "admin/generations"):
                answer = gateway.http.get(f"/v1/{path}", headers=using("ops"))
                assert (answer.status_code, answer.json()["error"]["code"]) == (503, "unavailable")
            assert gateway.http.get("/ready").is_success
            assert metric(gateway, f'cell_up{{cell="{lost.name}"}}') == 0
            assert metric(gateway, f'cell_up{{cell="{pool.name}"}}') == 1
        assert http.post(f"/v1/generations/{id}/stop", headers=SHOP).status_code == 503
        assert metric(pool.gateway, 'tokens_total{kind="prompt",model="tiny"}') >= counted
        assert complete(newcomer, "shop").is_success
        assert complete(newcomer, "shop", model="its-own").status_code == 503
        assert newcomer.http.get("/v1/models/its-own", headers=SHOP).status_code == 503
        assert start(pool.gateway, "open").status_code == 429
        message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
        turn = {"id": "chat", "messages": [message], "max_tokens": 2}
        assert '"finish"' in http.post("/v1/ui/chat", json=turn, headers=SHOP).text
    wait_for(lambda: states(newcomer)[lost.name] == "up")
    assert newcomer.generation(id, headers=SHOP)["state"] == "done"
    newcomer.kill()


def test_a_request_for_an_expected_model_waits_only_where_its_worker_will_come(pool):
    home, gateway = pool.cells[1], pool.add_gateway(expected_models="own,unseen")

    def models():
        status = gateway.http.get("/v1/status", headers=using("ops")).json()
        return {each["model"] for each in status["workers"]}

    worker = home.add_worker(served_name="own")
    wait_for(lambda: "own" in models())
    id = home.info(worker).id
    worker.kill()
    wait_for(lambda: not home.info(worker))
    home.redis.client.delete(keys.WORKER + id)  # as when it has been away for minutes
    assert "own" not in models()
    for number in range(8):
        id = start(gateway, "shop", str(number), model="own").json()["id"]
        assert pool.holders(id) == [home]
    with down(pool, home):
        wait_for(lambda: states(gateway)[home.name] == "down")
        for model in ("own", "unseen"):
            assert start(gateway, "shop", model=model).status_code == 503
    wait_for(lambda: states(gateway)[home.name] == "up")
    assert start(gateway, "shop", model="unseen").is_success
    gateway.kill()


def test_what_a_cell_has_missed_is_kept_if_it_fails_again(pool):
    async def catch_up():
        cell = Cell(GatewaySettings(redis_url=pool.redis_urls), pool.redis.url)
        failures, applied = [RedisUnavailable(ConnectionResetError())], asyncio.Event()

        async def delete():
            if failures:
                raise failures.pop()
            applied.set()

        cell.missed.append(delete)
        loops = [asyncio.create_task(loop) for loop in cell.loops()]
        await asyncio.wait_for(applied.wait(), 20)
        for loop in loops:
            loop.cancel()
        await asyncio.wait(loops)
        await cell.close()
        return cell.missed

    assert not asyncio.run(catch_up())


def test_a_retry_in_an_outage_replaces_its_first_try(pool):
    lost, prompt = pool.cells[1], pool.script("abc", endless=True).prompt

    def begin(gateway, id):
        assert start(gateway, "shop", prompt, id=id, max_tokens=None).is_success

    with pool.only(lost):
        for id in ("twice", "deleted"):
            begin(pool.gateway, id)
    wait_for(lambda: len(pool.gateway.generation("twice", headers=SHOP)["text"]) > 3)
    with down(pool, lost):
        for id in ("twice", "deleted"):
            begin(pool.gateways[1], id)
        delete = partial(pool.gateways[1].http.delete, headers=SHOP)
        assert delete("/v1/generations/deleted").status_code == 503  # its first try is left
        assert delete(f"/v1/generations/{start(pool.gateway, 'shop').json()['id']}").is_success
    # Nobody has to ask for them.
    wait_for(lambda: lost.record("twice", "shop")["state"] == "done")
    wait_for(lambda: not pool.holders("deleted"))
    for gateway in pool.gateways:
        assert gateway.generation("twice", headers=SHOP)["state"] == "running"
    listed = pool.gateway.http.get("/v1/generations", headers=SHOP).json()["data"]
    assert [each["id"] for each in listed].count("twice") == 1
    with wire_of(pool.gateway) as wire:
        wire.send("attach", id="twice", after=3)
        assert wire.receive()["code"] == "stream_lost"


@contextmanager
def load(pool, key):
    """Six clients ask the pool's newest gateways. Gives the `done` events."""
    dones, stopped = [], threading.Event()

    def ask(client):
        for number in count():
            with wire_of(pool.gateways[client % len(pool.gateways)], key) as wire:
                fields = {"id": f"{client}-{number}"} if client % 2 else {}
                frames = wire.generate(
                    prompt=f"{client} {number}",
                    model="tiny",
                    max_tokens=8,
                    ignore_eos=True,
                    **fields,
                )
            dones.append(frames[-1])
            if stopped.wait(0.05):
                return

    with ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(ask, client) for client in range(6)]
        try:
            yield dones
        finally:
            stopped.set()
    for client in clients:
        client.result()


def retire(pool, cell, *flags):
    return tokenwire("retire", cell.name, "--grace", 0, *flags, redis_url=pool.redis_urls)


def test_a_move_that_is_cut_off_anywhere_counts_nothing_twice(pool, monkeypatch):
    leaving = pool.cells[2]
    with pool.only(leaving):
        for user in ("ann", "bob"):
            assert complete(pool.gateway, "budget", "x" * 30, subject=user).is_success
    before, run, steps = usage(pool.gateway, "ops"), BlockingClient.run, count()
    monkeypatch.setattr("tokenwire.cli.retire._NOTICE_SECONDS", 0)

    def cut_off(client, name, *texts, **arguments):
        """Some steps take effect, and their answers are lost."""
        answer = run(client, name, *texts, **arguments)
        if name.endswith("_batch") and answer and next(steps) % 5 in (1, 3, 4) and cuts:
            cuts.pop()
            raise ConnectionResetError
        return answer

    cuts, reports = [None] * 6, set()
    monkeypatch.setattr(BlockingClient, "run", cut_off)
    while (ran := retire(pool, leaving)).code:
        assert "run this again" in ran.err
        pool.wait_for_states({leaving: "retired"})
        reports.add(pool.gateway.http.get("/v1/usage", headers=SHOP).status_code)
    assert not cuts and reports == {503}
    assert not retire(pool, leaving).code
    assert usage(pool.gateway, "ops") == before
    assert not leaving.redis.client.keys(keys.USAGE + "*")
    assert complete(pool.gateway, "budget").status_code == 429

    assert not retire(pool, leaving, "--undo").code
    pool.wait_for_states({leaving: "up"})


def test_usage_that_reaches_a_retired_cell_is_not_left_there_in_silence(pool, monkeypatch):
    def move_while_all_retire(source, target, name):
        moving.close(target)

    monkeypatch.setattr("tokenwire.cli.retire._NOTICE_SECONDS", 0)
    monkeypatch.setattr(moving, "move", move_while_all_retire)
    assert "which is retired too" in retire(pool, pool.cells[2]).err
    for cell in pool.cells:
        assert not retire(pool, cell, "--undo").code
    pool.wait_for_states(dict.fromkeys(pool.cells, "up"))


def test_a_cell_that_the_pool_needs_is_not_retired(pool):
    cell = pool.cells[2]
    refusal = tokenwire("retire", "redis://:secret@x", redis_url=pool.redis_urls).err
    assert "no cell has that name" in refusal and "secret" not in refusal
    assert (
        "no other cell would be left"
        in tokenwire("retire", cell.name, redis_url=cell.redis.url).err
    )
    worker = cell.add_worker(served_name="rare")
    assert "no other cell serves rare" in retire(pool, cell).err
    assert not cell.redis.client.exists(keys.RETIRED)
    worker.kill()
    wait_for(lambda: not cell.info(worker))


def test_a_cell_is_added_and_another_retired_under_load(pool):
    """This changes the pool for good, so it comes last."""
    leaving, prompt = pool.cells[1], pool.script("abc", endless=True).prompt
    pool.receiver.answer = lambda post: 500
    with pool.only(leaving), wire_of(pool.gateway, "hooked") as wire:
        wire.send("generate", id="paused", prompt=prompt, model="tiny")
        wire.until("token")
    old = pool.gateways
    with load(pool, "books") as dones:
        added = pool.add_cell()
        pool.gateways = [pool.add_gateway()]
        added.add_worker()
        wait_for(lambda: pool.holders(dones[-1]["id"], "books") == [added])

        ran = retire(pool, leaving)
        assert not ran.code and "had to be ended: 1." in ran.out, ran
        paused = pool.gateways[0].generation("paused", headers=using("hooked"))
        assert "was retired" in paused["error"]["message"]
        leaving.worker.signal(signal.SIGTERM)
        pool.cells.remove(leaving)
        old, pool.gateways = old + pool.gateways, [pool.add_gateway()]
        so_far = len(dones)
        wait_for(lambda: len(dones) > so_far + 12)
        leaving.__exit__()
        wait_for(lambda: len(dones) > so_far + 24)

    gateway = pool.gateways[0]
    print(f"{len(dones)} requests")
    assert {done["finish_reason"] for done in dones} == {"max_length"}
    assert usage(gateway, "books") == usage_in(dones)
    assert usage(gateway, "hooked") == usage_in([paused])
    series = 'key_tokens_total{key="books",kind="completion",model="tiny"}'
    assert metric(gateway, series) == 8 * len(dones)
    pool.receiver.answer = lambda post: 200
    wait_for(lambda: metric(gateway, 'webhooks_total{key="hooked",outcome="delivered"}') == 1)
    assert json.loads(pool.receiver.posts[-1].body)["data"]["id"] == "paused"
    assert not any("Traceback" in each.output for each in old)
