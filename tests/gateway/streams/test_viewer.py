"""A viewer on a real log, with the live path in the test's hands."""

import asyncio
import zlib

import pytest

from tokenwire.bus import keys
from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.lifecycle.watch import Progress
from tokenwire.bus.log.entries import Entry, crc_with, entry_after, wire_form
from tokenwire.errors import TokenwireError
from tokenwire.protocol import encode
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.streams.resume import find_place
from tokenwire_gateway.streams.viewer import INBOX_LIMIT, Viewer

ENTRIES = [Entry(seq, 1, encode("started", seq=seq)) for seq in range(3 * INBOX_LIMIT)]


def stored(entry):
    _, type, message, start = wire_form(entry)
    return {type: message[start - 1 :]}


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
        cluster.redis.client.xadd(keys.LOG + "a.b", stored(entry), f"{entry.seq}-1")

    async def main():
        bus = GatewayBus(GatewaySettings(redis_url=cluster.redis.url))
        viewer, frames = Viewer(bus, "a.b", None, 1), []
        mischief(viewer)
        while len(frames) < len(ENTRIES):
            frames += await asyncio.wait_for(anext(viewer), 30)
        await bus.close()
        return frames

    assert asyncio.run(main()) == [entry.event for entry in ENTRIES]


def written(*texts):
    """A log as a worker stamps it."""
    entries, crc = [Entry(0, 1, encode("accepted"))], 0
    for seq, text in enumerate(texts, 1):
        event = encode("token", id="b", seq=seq, text=text)
        crc = crc_with(event, crc)
        entries.append(entry_after(entries[-1], event, crc))
    return entries


@pytest.mark.parametrize(("rewritten", "last"), [("abcd", '"text":"d"'), ("aXcd", "stream_lost")])
def test_a_live_event_is_taken_only_onto_the_same_past(cluster, rewritten, last):
    """The relay's connection stayed open while Redis lost two events, and others were written."""
    seen, log = written(*"abc"), written(*rewritten)
    for entry in log:
        cluster.redis.client.xadd(keys.LOG + "a.b", stored(entry), entry.id)

    async def main():
        bus = GatewayBus(GatewaySettings(redis_url=cluster.redis.url))
        viewer = Viewer(bus, "a.b", seen[-1], 1)
        for entry in log[2:]:
            viewer.offer(entry)
        frames = await asyncio.wait_for(anext(viewer), 30)
        await bus.close()
        return frames

    (frame,) = asyncio.run(main())
    assert last in frame


def test_a_resume_reads_two_entries_and_a_crowd_waits_its_turn(cluster):
    log, client = written(*"é" * 5000), cluster.redis.client
    with client.pipeline() as calls:
        for entry in log:
            calls.xadd(keys.LOG + "a.b", stored(entry), entry.id)
        calls.execute()
    crc, crowd = zlib.crc32(("é" * 4000).encode()), 500

    async def main():
        bus = GatewayBus(GatewaySettings(redis_url=cluster.redis.url))
        places = await asyncio.gather(*(find_place(bus, "a.b", 4000, crc) for _ in range(crowd)))
        assert set(places) == {log[4000]}
        assert client.info("commandstats")["cmdstat_xrange"]["calls"] == crowd
        for after, wrong in [(4000, crc + 1), (3999, crc), (5001, None), (-1, 1)]:
            with pytest.raises(TokenwireError, match="stream_lost"):
                await find_place(bus, "a.b", after, wrong)
        await bus.close()

    asyncio.run(main())
