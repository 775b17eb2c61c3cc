"""How a log's entries are stored, and the stamps that tie each to all before it.

An entry's id is `SEQ-STAMP`. A worker's stamp holds the CRC-32 of the text so far, and a hash of
the events so far. So two logs that have an id in common are the same up to it, whatever Redis has
lost and whoever has written since. `accepted` is stamped with the time, and `done` repeats the
stamp before it. Release 1225521 stamped every entry with the time.
"""

import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from pydantic_core import from_json

from tokenwire.bus import keys
from tokenwire.protocol import is_done

_HASH_BITS = 30
_HASH_MASK = (1 << _HASH_BITS) - 1
_HOLDS_CRC = 1 << 62  # far above any time
_TOKEN_START = re.compile(r'\{"type":"token","id":"[\w-]*","seq":\d+,', re.ASCII)

Stored = Iterable[tuple[str, dict[str, str]]]  # as XRANGE answers


class Entry(NamedTuple):
    """An event in a log."""

    seq: int
    stamp: int
    event: str

    @classmethod
    def parse(cls, entry_id: str, event: str) -> "Entry":
        seq, _, stamp = entry_id.partition("-")
        return cls(int(seq), int(stamp), event)

    @property
    def id(self) -> str:
        return f"{self.seq}-{self.stamp}"


def wire_form(entry: Entry) -> tuple[str, str, int]:
    """Its id, its message on the channel, and where in that the stored part begins, from 1."""
    id, event = entry.id, entry.event
    head = _TOKEN_START.match(event)
    return id, f"{id} {event}", len(id) + 2 + (head.end() if head else 0)


def entries_of(address: str, stored: Stored) -> list[Entry]:
    """A token is stored without the start that the log's key and the entry's id imply."""
    start = f'{{"type":"token","id":"{keys.id_of(address)}","seq":'
    entries = []
    for entry_id, fields in stored:
        seq, _, stamp = entry_id.partition("-")
        event = fields["event"]
        whole = event if event.startswith("{") else f"{start}{seq},{event}"
        entries.append(Entry(int(seq), int(stamp), whole))
    return entries


def entry_after(previous: Entry, event: str, crc: int) -> Entry:
    """`crc` is that of the text up to and with `event`."""
    return Entry(previous.seq + 1, _HOLDS_CRC | crc << _HASH_BITS | _hash(previous, event), event)


def follows(previous: Entry, entry: Entry) -> bool:
    """Whether `entry` was written onto this very `previous`, not onto another with its seq."""
    if entry.seq != previous.seq + 1:
        return False
    if is_done(entry.event):
        return entry.stamp == previous.stamp
    return entry.stamp & _HASH_MASK == _hash(previous, entry.event)


def stamped_crc(entry: Entry) -> int | None:
    """The CRC of the text up to and with `entry`, if its stamp tells."""
    if entry.stamp < _HOLDS_CRC or is_done(entry.event):
        return None
    return (entry.stamp ^ _HOLDS_CRC) >> _HASH_BITS


def crc_with(event: str, crc: int) -> int:
    """The CRC of the text so far, carried over one more event."""
    if event.startswith('{"type":"prompt_scores"'):  # megabytes to parse, and it has no text
        return crc
    return zlib.crc32(from_json(event).get("text", "").encode(), crc)


def _hash(previous: Entry, event: str) -> int:
    return zlib.crc32(event.encode(), previous.stamp & _HASH_MASK) & _HASH_MASK
