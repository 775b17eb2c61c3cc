import asyncio

from tokenwire.bus.log.entries import Entry, entry_after
from tokenwire.protocol import encode
from tokenwire_gateway.streams.viewer import Viewer


def token(seq):
    event = encode("token", seq=seq)
    return entry_after(token(seq - 1), event, 0) if seq else Entry(0, 0, event)


def draft(follows, nfe):
    return Entry(follows, 0, encode("draft", nfe=nfe))


def relayed(*entries):
    viewer = Viewer(None, "owner.id", token(2), outage_timeout=1)
    for entry in entries:
        viewer.offer(entry)
    return asyncio.run(anext(viewer))


def test_a_viewer_gets_only_the_newest_draft_and_in_its_place():
    frames = relayed(draft(2, 1), token(3), draft(3, 2), draft(3, 3), token(4))
    assert frames == [token(3).event, draft(3, 3).event, token(4).event]


def test_a_draft_that_follows_another_seq_is_not_relayed():
    assert relayed(draft(1, 1), token(3)) == relayed(token(3), draft(4, 1)) == [token(3).event]
