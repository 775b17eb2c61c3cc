"""A request's stop strings, which may span tokens."""

from bisect import bisect_left
from collections.abc import Collection


class StopFilter:
    """Lets text through up to the first stop string, and holds back what may become one."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops = sorted(set(stops))
        self._initials = {stop[0] for stop in stops}
        self.held = ""
        self.matched: str | None = None
        self.has_stops = bool(stops)

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def add(self, text: str) -> str:
        if not self._stops or not text:
            return text
        text = self.held + text
        self.held = ""
        if found := self._first_stop(text):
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
        found = self._first_stop(self.held + text) if text else None
        return (self.held + text)[: found.start if found else None]

    def would_stop(self, text: str) -> bool:
        return self._first_stop(self.held + text) is not None

    def _first_stop(self, text: str) -> slice | None:
        """The first to be completed, which is the same however the text is cut into tokens."""
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        return slice(*reversed(min(spans))) if spans else None

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
