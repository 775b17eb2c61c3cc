"""Which pages of the KV cache are in use, and which hold a prefix worth keeping."""

from collections import Counter, OrderedDict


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

    def reuse(self, block_hash: bytes) -> int | None:
        page = self._page_by_hash.get(block_hash)
        if page is not None:
            self._idle.pop(page, None)
            self._ref_counts[page] += 1
        return page

    def count_freed(self, holdings: list[list[int]]) -> int:
        """How many pages would come free if all of these were released."""
        released = Counter(page for pages in holdings for page in pages)
        return sum(count == self._ref_counts[page] for page, count in released.items())

    def release(self, pages: list[int]) -> None:
        # Last first: a page is of no use once one before it is evicted.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                if page in self._hash_by_page:
                    self._idle[page] = None
                else:
                    self._empty.append(page)
