"""One reply's way from token ids to deltas: detokenizer, then parser, then stop strings."""

from collections.abc import Collection, Sequence
from typing import Any

from tokenwire.protocol import MASK_TEXT
from tokenwire_workers.text.detokenizer import Detokenizer
from tokenwire_workers.text.parser import Parser
from tokenwire_workers.text.stop_strings import StopFilter
from tokenwire_workers.text.vocabulary import Vocabulary

_HOLE = "\uffff"  # no character of any text, so that a stop string can't match inside a mask


class TextStream:
    """Turns each token into a delta, and holds back the text whose meaning is still open."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        context: Sequence[int] = (),
        stops: Collection[str] = (),
        parser: Parser | None = None,
    ) -> None:
        """`context` is the text that the reply continues."""
        self.vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, context)
        self._stops = StopFilter(stops)
        self._parser = parser

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def closed_calls(self) -> int:
        return self._parser.closed_calls if self._parser else 0

    def add(self, token: int) -> dict[str, Any]:
        """The token's delta: `text`, and `reasoning` and `tool_calls` if it adds to them."""
        text = self._detokenizer.add(token)
        if not self._parser:
            return {"text": self._stops.add(text)}
        # Stop strings end the answer, but not the thinking before it or a tool's arguments.
        delta = self._parser.add(text + self._parser.markers.get(token, ""))
        return delta.fields() | {"text": self._stops.add(delta.text)}

    def tail(self, final: bool) -> dict[str, Any]:
        """The delta of what is held back, if the reply ends here. Nothing may follow `final`."""
        tail: dict[str, Any] = {"text": self._detokenizer.held}
        if self._parser:
            tail = self._parser.ending_with(tail["text"], final).fields()
        tail["text"] = self._stops.ending_with(tail["text"])
        if self._stops.stopped:
            tail["stop_sequence"] = self._stops.matched
        return tail

    def would_stop(self, tokens: Sequence[int | None]) -> bool:
        """Whether adding `tokens` is certain to reach a stop string."""
        if not self._stops.has_stops:
            return False
        text = self._detokenizer.preview(tokens, _HOLE).rstrip("\ufffd")
        if self._parser:
            has_marker = any(token in self._parser.markers for token in tokens)
            text = "" if has_marker else self._parser.peek(text)
        return self._stops.would_stop(text)

    def preview(self, tokens: Sequence[int | None]) -> str:
        """The answer that `tokens` would add, with a mask for each None. Changes nothing."""
        text = self._detokenizer.preview(tokens, _HOLE)
        if self._parser:
            text = self._parser.ending_with(text, final=False).text
        return self._stops.ending_with(text).replace(_HOLE, MASK_TEXT)
