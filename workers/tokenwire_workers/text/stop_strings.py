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
        if not self._stops:
            return text
        text = self.held + text
        self.held = ""
        if (end := self._first_stop(text)) is not None:
            self.matched = next(stop for stop in self._stops if text.startswith(stop, end))
            return text[:end]
        for start, character in enumerate(text):
            if character in self._initials and self._begins_a_stop(text[start:]):
                self.held = text[start:]
                return text[:start]
        return text

    def ending_with(self, text: str) -> str:
        """What is still to come out, if the reply ends with `text`."""
        if self.stopped:
            return ""
        return (self.held + text)[: self._first_stop(self.held + text) if text else None]

    def would_stop(self, text: str) -> bool:
        return self._first_stop(self.held + text) is not None

    def _first_stop(self, text: str) -> int | None:
        return min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
