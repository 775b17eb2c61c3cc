"""A request's stop strings, which may span tokens."""

from bisect import bisect_left
from collections.abc import Collection


class StopFilter:
    """Lets text through up to the first stop string, and holds back what may become one."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops = sorted(set(stops))
        self._initials = {stop[0] for stop in stops}
        self._by_last: dict[str, list[str]] = {}  # character; the longest first
        for stop in sorted(self._stops, key=len, reverse=True):
            self._by_last.setdefault(stop[-1], []).append(stop)
        self.held = ""
        self.matched: str | None = None
        self.has_stops = bool(stops)

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def add(self, text: str) -> str:
        if not self._stops or not text:
            return text
        text, old = self.held + text, len(self.held)
        self.held = ""
        if found := self._first_stop(text, old):
            self.matched = text[found]
            return text[: found.start]
        for start, character in enumerate(text):
            if character in self._initials and self._begins_a_stop(text[start:]):
                self.held = text[start:]
                return text[:start]
        return text

    def ending_with(self, text: str) -> str:
        """What is still to come out, if the reply ends with `text`."""
        if self.stopped:
            return ""
        found = self._first_stop(self.held + text, len(self.held)) if text else None
        return (self.held + text)[: found.start if found else None]

    def would_stop(self, text: str) -> bool:
        return self._first_stop(self.held + text, len(self.held)) is not None

    def _first_stop(self, text: str, old: int) -> slice | None:
        """The first to be completed, which is the same however the text is cut into tokens.

        None ends within the `old` characters, so the work doesn't grow with what is held.
        """
        for end in range(old + 1, len(text) + 1):
            for stop in self._by_last.get(text[end - 1], ()):
                if text.endswith(stop, 0, end):
                    return slice(end - len(stop), end)
        return None

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
