"""What a worker remembers of a log that it writes, so that it can write it again."""

import time
from collections import deque
from functools import reduce
from threading import Event

from tokenwire.bus.log.entries import Entry, crc_with, entry_after, stamped_crc
from tokenwire.bus.messages import Update

_KEPT_ENTRIES = 8192  # half a minute of the fastest stream
_UNCOUNTED_BYTES = 2**15  # what a claim may write before its key's bytes are counted again


class Journal:
    """The end of one claim's log, and its record's fields, as Redis has acknowledged them."""

    def __init__(self, log: list[Entry], record: dict[str, str | int], end_thinking: Event) -> None:
        self.record = record
        self.end_thinking = end_thinking  # its claim's
        self.last_token_at: float | None = None  # of this claim's own tokens
        self.written_at = time.monotonic()
        self.ended = False
        self._uncounted = 0
        self.finish: str | None = None
        self.error: str | None = None
        self._entries = deque(log, _KEPT_ENTRIES)
        self._crc = stamped_crc(log[-1]) or reduce(lambda crc, e: crc_with(e.event, crc), log, 0)

    @property
    def length(self) -> int:
        """Of the log, with its `done`."""
        return self._entries[-1].seq + 1 + bool(self.finish)

    def stamp(self, update: Update) -> list[Entry]:
        """The entries that `update` adds: the same however often it is tried."""
        entries, last, crc = [], self._entries[-1], self._crc
        if update["after"] == last.seq:
            for event in update["events"]:
                crc = crc_with(event, crc)
                entries.append(last := entry_after(last, event, crc))
        return entries

    def has_grown(self, update: Update) -> bool:
        """Whether, with `update`, enough has been written since the last time that this said so."""
        self._uncounted += sum(map(len, update["events"]))
        if update["record"]:
            self._uncounted += sum(len(str(part)) for part in update["record"])
        grown = self._uncounted > _UNCOUNTED_BYTES
        if grown:
            self._uncounted = 0
        return grown

    def acknowledge(self, update: Update, entries: list[Entry], outcome: str, now: float) -> None:
        self.written_at = now
        self.ended = outcome != "running"
        if outcome == "lost":
            return
        if entries and entries[0].seq == self._entries[-1].seq + 1:
            self._entries += entries
            self._crc = stamped_crc(entries[-1]) or 0
        if update["tokens"]:
            self.last_token_at = now
        if fields := update["record"]:
            self.record |= zip(map(str, fields[::2]), fields[1::2], strict=True)
        # An error of Redis's own finding, such as a timeout, it will find again.
        if outcome in (update.get("finish"), "user_stopped"):
            self.finish, self.error = outcome, update.get("error")

    def after(self, entry_id: str) -> list[Entry] | None:
        """What follows an entry. None if that is not one of ours."""
        missing: list[Entry] = []
        for entry in reversed(self._entries):
            if entry.id == entry_id:
                return missing[::-1]
            missing.append(entry)
        return None
