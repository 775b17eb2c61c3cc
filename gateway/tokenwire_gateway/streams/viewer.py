"""One reader's place in one generation. Pub/sub is its live path; the log is the truth."""

import asyncio
import time
from collections import deque
from typing import Self

from tokenwire.bus import keys
from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.lifecycle.watch import Progress
from tokenwire.bus.log.entries import Entry, follows
from tokenwire.bus.server.failures import RedisUnavailable
from tokenwire.protocol import Frame, encode
from tokenwire_gateway.streams.fairness import place_for, take_turn

# A reader that falls further behind is served from the log, so it costs no more memory than this.
INBOX_LIMIT = 256
_RETRY_INTERVAL = 0.1
_SHORT_PAGE = 16  # entries that are relayed without waiting for a turn


class Viewer:
    """Gives one reader each event once and in order: live when it can, else from the log."""

    def __init__(
        self, bus: GatewayBus, address: str, after: Entry | None, outage_timeout: float
    ) -> None:
        """`after` is the reader's last entry. A read waits `outage_timeout` seconds for Redis."""
        self.address = address
        self._finished = after is not None and after.event.type == "done"
        self._bus = bus
        self._last = after
        self._outage_timeout = outage_timeout
        self._inbox: deque[Entry] = deque()
        self._queued_frame: Frame | None = None  # an unsent place in the queue
        self._draft: Entry | None = None  # the newest, under the seq that it follows
        self._stale = False
        self._ahead_since: float | None = None  # of the log, which has lost its tail
        self._unwatched_since: float | None = None
        self._failure: RedisUnavailable | None = None
        self._has_record = True
        self._reported_seq = -1
        self._queue_position = 0
        self._wake = asyncio.Event()

    @property
    def seq(self) -> int:
        return self._last.seq if self._last else -1

    def offer(self, entry: Entry) -> None:
        """Take a live event. Never waits: one connection serves every viewer."""
        if entry.event.type == "draft":
            self._draft = entry
        else:
            if len(self._inbox) >= INBOX_LIMIT:
                self.mark_stale()
            self._inbox.append(entry)
        self._wake.set()

    def mark_stale(self) -> None:
        """Live events may have been lost: read the log before relaying any more."""
        self._inbox.clear()
        self._stale = True
        self._wake.set()

    def report(self, progress: Progress) -> None:
        """Take what the record says, a few times a second."""
        self._unwatched_since = self._failure = None
        # An event that was written before the previous report should have come by now.
        is_behind = self.seq < self._reported_seq and not self._inbox
        is_ahead = self._ahead_since or (progress.state == "done" and progress.seq <= self.seq)
        self._has_record = progress.state != "missing"
        if not self._has_record or is_behind or is_ahead:
            self.mark_stale()
        self._reported_seq = progress.seq
        if (
            progress.position
            and progress.position != self._queue_position
            and self.seq == progress.seq
        ):
            self._queue_position = progress.position
            self._queued_frame = encode(
                "queued", id=keys.id_of(self.address), position=self._queue_position
            )
            self._wake.set()

    def report_failure(self, failure: RedisUnavailable) -> None:
        """The watch was refused. A Redis that can still be read would never end the wait."""
        self._unwatched_since = self._unwatched_since or time.monotonic()
        if time.monotonic() - self._unwatched_since > self._outage_timeout:
            self._failure = failure
            self._wake.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Frame]:
        """All the frames that are ready, and at least one. The last of all is `done`."""
        while not self._finished:
            self._wake.clear()
            frames = await self._read_log() if self._stale else self._read_inbox()
            queued = self._queued_frame
            self._queued_frame = None
            if frames:
                self._finished = frames[-1].type == "done"
                return frames
            if queued:
                return [queued]
            if self._failure:
                raise self._failure
            if not self._stale and not self._draft_is_due():
                await self._wake.wait()
        raise StopAsyncIteration

    def _read_inbox(self) -> list[Frame]:
        frames = self._read_draft()
        while self._inbox and not self._stale:
            entry = self._inbox.popleft()
            if self._last and follows(self._last, entry):  # only the log vouches for the first
                self._last, self._ahead_since = entry, None
                frames += [entry.event, *self._read_draft()]
            elif entry.seq > self.seq:
                self.mark_stale()
        return frames

    def _draft_is_due(self) -> bool:
        return self._draft is not None and self._draft.seq == self.seq

    def _read_draft(self) -> list[Frame]:
        """A draft is relayed right after the event that it follows, or never."""
        if self._draft is None or not self._draft_is_due():
            return []
        draft, self._draft = self._draft, None
        return [draft.event]

    async def _read_log(self) -> list[Frame]:
        self._stale = False
        page = await self._page()
        if page is None:
            self._ahead_since = self._ahead_since or time.monotonic()
            is_overdue = time.monotonic() - self._ahead_since > self._outage_timeout
            return [self._lost_frame()] if is_overdue else []
        self._ahead_since = None
        if not page or not self._continues(page):
            return [self._lost_frame()]
        if self._last:
            page = page[1:]
        if page:
            self._last = page[-1]
        elif not self._has_record:  # it was evicted, and nobody can end the log without it
            return [self._lost_frame()]
        if len(page) > 1:  # a page may not reach the log's end
            self._stale = True
        return [entry.event for entry in page]

    def _continues(self, page: list[Entry]) -> bool:
        """A page starts with the entry last relayed, unless Redis has lost or replaced it."""
        starts = page[0] == self._last if self._last else page[0].seq == 0
        return starts and page[-1].seq - page[0].seq == len(page) - 1

    async def _page(self) -> list[Entry] | None:
        """None if the log ends before the reader's place, and a worker may yet get there again."""
        deadline, first = time.monotonic() + self._outage_timeout, max(self.seq, 0)
        while True:
            try:
                if (page := await self._page_in_turn(first)) or not self._last:
                    return page
                if (await self._bus.record(self.address, "state")).get("state", "done") != "done":
                    return None
                return await self._bus.page(self.address, first)  # it may have ended just now
            except RedisUnavailable:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_INTERVAL)

    async def _page_in_turn(self, first: int) -> list[Entry]:
        async with place_for("page", self._bus):
            if self._failure:  # Redis went away while it waited
                raise self._failure
            page = await self._bus.page(self.address, first)
            if len(page) > _SHORT_PAGE:
                await take_turn()
            return page

    def _lost_frame(self) -> Frame:
        return encode(
            "done",
            id=keys.id_of(self.address),
            seq=self.seq + 1,
            finish_reason="error",
            text="",
            usage={"prompt_tokens": 0, "cached_tokens": 0, "completion_tokens": 0},
            timings={},
            error={"code": "stream_lost", "message": "Redis no longer holds this reply"},
        )
