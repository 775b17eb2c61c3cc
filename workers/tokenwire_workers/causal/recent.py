"""The cache's second pool, for layers that need only the end of a sequence.

Its page holds the keys and values of the layers with a sliding window, or the state of the
recurrent layers after the page's last token so far. A sequence gives such pages back as it moves
on, so a prefix can be reused only where those before its end are still cached. The pages before a
*checkpoint* are kept as long as any prefix, and the rest are the first to be used again.
"""

import math

from tokenwire_workers.backends.interface import Rules
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.causal.pages import PagePool
from tokenwire_workers.causal.sequence import Sequence

# A chat's next turn may differ in this prompt's last tokens, such as a tag that opens a thought.
_UNSETTLED_TOKENS = 8


class RecentPages:
    """Keeps each sequence's `recent` table. For a model with no such pool, all stay empty."""

    def __init__(self, rules: Rules) -> None:
        self.pool = PagePool(rules.recent_pages)
        self._window, self._reach = rules.window, rules.reach

    def resume(self, sequence: Sequence) -> int:
        """Of the cached pages that a sequence has found, how many it can go on from."""
        found = usable = len(sequence.pages)
        if not self.pool.count:
            return found
        for index in reversed(range(found)):
            if index >= usable - self._reach and sequence.block_hash(index) not in self.pool:
                usable = index
        for index in range(max(0, usable - self._reach), usable):
            sequence.recent[index] = self.pool.reuse(sequence.block_hash(index))
        # Where this prompt leaves an earlier one, as after a system message, the next may too.
        sequence.checkpoints = (usable, found, (len(sequence.tokens) - _UNSETTLED_TOKENS) // PAGE)
        return usable

    def needed_to_start(self, sequence: Sequence) -> int:
        """Its window or its states, the page that it is filling, and one to move on to."""
        most = min(math.ceil(len(sequence.tokens) / PAGE), self._reach + 2, self.pool.count)
        return most - len(sequence.recent)

    def chunk_end(self, sequence: Sequence, wanted: int) -> int:
        """Where a prompt's next chunk must end, if before `wanted`."""
        if self._window:  # it leaves half of the free pages to the others in its step
            pages = math.ceil(sequence.computed / PAGE) + max(1, self.pool.free // 2)
            return min(wanted, pages * PAGE)
        stops = [pages * PAGE for pages in sequence.checkpoints]  # a state is a chunk's last
        return min([wanted, *(stop for stop in stops if stop > sequence.computed)])

    def missing(self, sequence: Sequence, end: int) -> list[int]:
        written = self._written(sequence.computed, end)
        return [index for index in written if index not in sequence.recent]

    def allocate(self, sequence: Sequence, end: int) -> None:
        for index in self.missing(sequence, end):
            sequence.recent[index] = self.pool.allocate()

    def advance(self, sequence: Sequence, chunk: Chunk) -> None:
        """It keeps what its last full page needs, so that a chat can go on from a reply's end."""
        full = chunk.end // PAGE
        if full == chunk.start // PAGE:
            return
        for index in self._written(chunk.start, chunk.end):
            if index < full:
                self.pool.cache(sequence.recent[index], sequence.block_hash(index))
        for index in [index for index in sequence.recent if index < full - self._reach]:
            # A second window serves another question about the same document.
            kept = any(0 < pages - index <= 2 * self._reach for pages in sequence.checkpoints)
            self.pool.release([sequence.recent.pop(index)], kept)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(list(sequence.recent.values()))
        sequence.recent, sequence.checkpoints = {}, ()

    def _written(self, start: int, end: int) -> range:
        """The places in a sequence's table that a chunk writes to."""
        last = (end - 1) // PAGE
        return range(start // PAGE if self._window else last, last + 1 if self.pool.count else 0)
