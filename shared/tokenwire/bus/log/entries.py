"""How a log's entries are stored, and the stamps that tie each to all before it.

An entry's id is `SEQ-STAMP`. A worker's stamp holds the CRC-32 of the text so far, and a hash of
the events so far. So two logs that have an id in common are the same up to it, whatever Redis has
lost and whoever has written since. `accepted` is stamped with the time, and `done` repeats the
stamp before it.
"""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from pydantic_core import from_json

from tokenwire.bus import formats, keys
from tokenwire.protocol import Frame

_HASH_BITS = 30
_HASH_MASK = (1 << _HASH_BITS) - 1
_HOLDS_CRC = 1 << 62  # far above any time

Stored = Iterable[tuple[str, dict[str, str]]]  # as XRANGE answers


class Entry(NamedTuple):
    """An event in a log."""

    seq: int
    stamp: int
    event: Frame

    @classmethod
    def parse(cls, message: str) -> "Entry":
        """A message on a channel."""
        entry_id, type, event = message.split(" ", 2)
        seq, _, stamp = entry_id.partition("-")
        return cls(int(seq), int(stamp), Frame.of(type, event))

    @property
    def id(self) -> str:
        return f"{self.seq}-{self.stamp}"


def wire_form(entry: Entry) -> tuple[str, str, str, int]:
    """Its id, its type, its message on the channel, and where in that the stored part begins.

    A token is stored without its type, id and seq, which the log's key and the entry imply.
    """
    id, event = entry.id, entry.event
    head = f"{id} {event.type} "
    implied = event.index(",", event.index('"seq":')) + 1 if event.type == "token" else 0
    return id, event.type, head + event, len(head) + implied + 1


def entries_of(address: str, stored: Stored) -> list[Entry]:
    start = f'{{"type":"token","id":"{keys.id_of(address)}","seq":'
    entries = []
    for entry_id, fields in stored:
        seq, _, stamp = entry_id.partition("-")
        ((type, text),) = fields.items()
        if type == formats.UNTYPED:
            event = formats.untyped_frame(text, f"{start}{seq},")
        else:
            event = Frame.of(type, f"{start}{seq},{text}" if type == "token" else text)
        entries.append(Entry(int(seq), int(stamp), event))
    return entries


def entry_after(previous: Entry, event: Frame, crc: int) -> Entry:
    """`crc` is that of the text up to and with `event`."""
    return Entry(previous.seq + 1, _HOLDS_CRC | crc << _HASH_BITS | _hash(previous, event), event)


def follows(previous: Entry, entry: Entry) -> bool:
    """Whether `entry` was written onto this very `previous`, not onto another with its seq."""
    if entry.seq != previous.seq + 1:
        return False
    if entry.event.type == "done":
        return entry.stamp == previous.stamp
    return entry.stamp & _HASH_MASK == _hash(previous, entry.event)


def stamped_crc(entry: Entry) -> int | None:
    """The CRC of the text up to and with `entry`, if its stamp tells."""
    if entry.stamp < _HOLDS_CRC or entry.event.type == "done":
        return None
    return (entry.stamp ^ _HOLDS_CRC) >> _HASH_BITS


def crc_with(event: Frame, crc: int) -> int:
    """The CRC of the text so far, carried over one more event."""
    if event.type == "prompt_scores":  # long to parse, and it has no text
        return crc
    return zlib.crc32(from_json(event).get("text", "").encode(), crc)


def _hash(previous: Entry, event: Frame) -> int:
    return zlib.crc32(event.encode(), previous.stamp & _HASH_MASK) & _HASH_MASK
