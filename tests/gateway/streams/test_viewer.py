"""A viewer on a real log, with the live path in the test's hands."""

import asyncio
import json

import pytest

from tokenwire.bus import keys
from tokenwire.bus.gateway import GatewayBus, Progress
from tokenwire.bus.log import Entry
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.streams.viewer import INBOX_LIMIT, Viewer

ENTRIES = [Entry(seq, 1, json.dumps({"seq": seq})) for seq in range(3 * INBOX_LIMIT)]


def lose_some(viewer):
    for entry in ENTRIES[:3] + ENTRIES[1:3] + ENTRIES[7:9]:
        viewer.offer(entry)


def flood(viewer):
    for entry in ENTRIES:
        viewer.offer(entry)
        assert len(viewer._inbox) <= INBOX_LIMIT


def stay_silent(viewer):
    for _ in range(2):
        viewer.report(Progress("running", ENTRIES[-1].seq, 0))


@pytest.mark.parametrize("mischief", [lose_some, flood, stay_silent])
def test_each_event_comes_once_and_in_order(cluster, mischief):
    for entry in ENTRIES:
        cluster.redis.client.xadd(keys.LOG + "a.b", {"event": entry.event}, f"{entry.seq}-1")

    async def main():
        bus = GatewayBus(GatewaySettings(redis_url=cluster.redis.url))
        viewer, frames = Viewer(bus, "a.b", None, 1), []
        mischief(viewer)
        while len(frames) < len(ENTRIES):
            frames += await asyncio.wait_for(viewer.read(), 30)
        await bus.close()
        return frames

    assert asyncio.run(main()) == [entry.event for entry in ENTRIES]
