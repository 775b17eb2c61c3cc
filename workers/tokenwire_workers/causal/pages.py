"""Which pages of the KV cache are in use, and which hold a prefix worth keeping."""

from collections import Counter, OrderedDict


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        self._empty = list(reversed(range(count)))
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # named but unused, oldest first
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_name[self._names.pop(page)]
        self._users[page] = 1
        return page

    def name(self, page: int, name: bytes) -> None:
        """Offer a full page for reuse, under a digest of every token up to its end."""
        if name not in self._by_name:
            self._by_name[name], self._names[page] = page, name

    def reuse(self, name: bytes) -> int | None:
        page = self._by_name.get(name)
        if page is not None:
            self._idle.pop(page, None)
            self._users[page] += 1
        return page

    def release(self, pages: list[int]) -> None:
        # Last first: a page is of no use once one before it is evicted.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._names:
                    self._idle[page] = None
                else:
                    self._empty.append(page)
