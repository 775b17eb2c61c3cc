"""Which pages of the KV cache are in use, and which hold a prefix worth keeping."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PagePool:
    """Hands out pages, counts their users, and evicts the least recently used prefix."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._empty = list(reversed(range(count)))
        self._ref_counts: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached but unused, oldest first
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._page_by_hash

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_by_hash[self._hash_by_page.pop(page)]
        self._ref_counts[page] = 1
        return page

    def cache(self, page: int, block_hash: bytes) -> None:
        """Offer a full page for reuse, under a hash of every token up to its end."""
        if block_hash not in self._page_by_hash:
            self._page_by_hash[block_hash] = page
            self._hash_by_page[page] = block_hash

    def reuse(self, block_hash: bytes) -> int:
        page = self._page_by_hash[block_hash]
        self._idle.pop(page, None)
        self._ref_counts[page] += 1
        return page

    def has_room(self, wanted: int, holdings: Iterable[Iterable[int]]) -> bool:
        """Whether `wanted` pages would be free if all of these were released."""
        if wanted <= self.free:
            return True
        released = Counter(page for pages in holdings for page in pages)
        return wanted <= self.free + sum(
            n == self._ref_counts[page] for page, n in released.items()
        )

    def release(self, pages: list[int], keep: bool = True) -> None:
        """Those that aren't worth keeping stay cached too, but are the first to be evicted."""
        # Last first: a page is of no use once one before it is evicted.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                if page in self._hash_by_page:
                    self._idle[page] = None
                    self._idle.move_to_end(page, last=keep)
                else:
                    self._empty.append(page)
