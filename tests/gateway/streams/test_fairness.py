"""A key that asks for much waits for itself."""

import asyncio
import time

import httpx

from tokenwire.settings import GatewaySettings
from tokenwire_gateway.access.calls import ServedCall, current_call
from tokenwire_gateway.app import create_app
from tokenwire_gateway.streams.fairness import (
    PLACES_PER_KEY,
    PLACES_PER_USER,
    place_for,
    take_turn,
)
from tokenwire_gateway.streams.generations import Generations


def spawn(work, key, subject=None):
    current_call.set(ServedCall("id", "POST", key=key, subject=subject))
    return asyncio.create_task(work(subject or key))


def test_heavy_work_lets_other_keys_users_and_streams_go_between():
    order = []

    async def heavy(name):
        await take_turn()
        time.sleep(0.011)  # noqa: ASYNC251 (it stands for work that holds the loop)
        order.append(name)

    async def stream():
        while True:
            await asyncio.sleep(0)
            order.append("stream")

    async def main():
        streaming = asyncio.create_task(stream())
        hogs = [spawn(heavy, "shop", "hog") for _ in range(12)]
        others = [spawn(heavy, "shop", "ann"), spawn(heavy, "support")]
        await asyncio.sleep(0)
        hogs.pop(1).cancel()
        await asyncio.gather(*hogs, *others)
        streaming.cancel()

    asyncio.run(main())
    assert "hog hog" not in " ".join(order)
    calls = [name for name in order if name != "stream"]
    assert calls == ["hog", "support", "ann", *["hog"] * 10]


def test_calls_that_keep_coming_do_not_pass_one_that_waits():
    order = []

    async def heavy(name):
        await take_turn()
        time.sleep(0.011)  # noqa: ASYNC251
        order.append(asyncio.current_task())

    async def main():
        calls = []
        while len(order) < 5:
            calls.append(spawn(heavy, "shop"))
            await asyncio.sleep(0)
        assert order[:5] == calls[:5]

    asyncio.run(main())


def test_a_call_waits_as_the_end_user_of_its_query_from_its_first_turn(monkeypatch):
    """Or else the calls of `tokenwire batch` would all be ahead of their key's own."""
    parties = []

    async def note_party():
        parties.append((current_call.get().key, current_call.get().subject))

    async def main():
        app = create_app(Generations(GatewaySettings(api_keys="shop:secret")))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            await http.get("http://127.0.0.1/health?subject=batch", headers={"x-api-key": "secret"})

    monkeypatch.setattr("tokenwire_gateway.app.take_turn", note_party)
    asyncio.run(main())
    assert parties == [("shop", "batch")]


def test_a_key_and_each_of_its_users_have_a_few_places():
    inside = []

    async def hold(name):
        async with place_for("body"):
            inside.append(name)
            await asyncio.Event().wait()

    async def main():
        parties = [("shop", "hog"), ("shop", None), ("support", None)]
        tasks = [spawn(hold, *party) for party in parties for _ in range(20)]
        await asyncio.sleep(0)
        assert not any(task.done() for task in tasks)
        return [inside.count(name) for name in ("hog", "shop", "support")]

    rest = PLACES_PER_KEY - PLACES_PER_USER
    assert asyncio.run(main()) == [PLACES_PER_USER, rest, PLACES_PER_KEY]
