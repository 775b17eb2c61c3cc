"""One reply's way from token ids to deltas: detokenizer, then parser, then stop strings."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tokenwire.protocol import MASK_TEXT
from tokenwire_workers.batch import Mask
from tokenwire_workers.text.detokenizer import Detokenizer
from tokenwire_workers.text.parsing.parser import Parser
from tokenwire_workers.text.stop_strings import StopFilter
from tokenwire_workers.text.thought import Thought
from tokenwire_workers.text.vocabulary import Vocabulary

_HOLE = "\uffff"  # no character of any text, so that a stop string can't match inside a mask
_STAND_INS = 0x10F000  # characters for private use, one for each special token in a stop string
_SHORT_TAIL = 256  # characters


class TextStream:
    """Turns each token into a delta, and holds back the text whose meaning is still open."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        context: Sequence[int] = (),
        stops: Collection[str] = (),
        parser: Parser | None = None,
        special: Mapping[int, str] | None = None,
        record: Mapping[str, str] | None = None,
        thought: Thought | None = None,
    ) -> None:
        """`context` is the text that the reply continues. A stop may name a `special` token.

        `record` is what the reply's record must keep, for it to be read alike elsewhere.
        """
        self.vocabulary = vocabulary
        self.record = record or {}
        self._thought = thought
        self._detokenizer = Detokenizer(vocabulary, context)
        self._parser = parser
        joined = _HOLE.join(stops)
        named = {token: text for token, text in (special or {}).items() if text and text in joined}
        self._stop_tokens = {token: text for token, text in named.items() if text in stops}
        self._stand_ins = {token: chr(_STAND_INS + n % 0xFFE) for n, token in enumerate(named)}
        self._unseen = str.maketrans(dict.fromkeys(self._stand_ins.values()))
        self._as_given = {stop: stop for stop in stops}
        for stop in stops if named else ():
            variant = stop
            for token, text in named.items():
                variant = variant.replace(text, self._stand_ins[token])
            self._as_given[variant] = stop
        self._stops = StopFilter(self._as_given)
        self._tail: tuple[int, dict[str, Any]] = (0, {})  # what the parser held, and its delta

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def has_stops(self) -> bool:
        return self._stops.has_stops

    @property
    def closed_calls(self) -> int:
        return self._parser.closed_calls if self._parser else 0

    def way_out_of_thought(self) -> list[int]:
        """The only tokens that may come next, while a thought is being ended."""
        return self._thought.way_out(self._detokenizer.unfinished) if self._thought else []

    def banned_by_thought(self) -> Mask | None:
        if not (self._thought and (allowed := self.way_out_of_thought())):
            return None
        banned = np.ones(self._thought.vocab_size, np.bool_)
        banned[allowed] = False
        return banned

    def add(self, token: int) -> dict[str, Any]:
        """The token's delta: `text`, and `reasoning` and `tool_calls` if it adds to them."""
        if token in self._stop_tokens:  # it is no part of any text, so it ends thinking too
            delta = self.tail(final=True)
            self._stops.matched, self._parser = self._stop_tokens[token], None
            return delta
        if self._thought:
            self._thought.accept(token)
        delta = {"text": self._detokenizer.add(token)}
        if self._parser:
            # Stop strings end the answer, but not the thinking before it or a tool's arguments.
            delta = self._parser.add(delta["text"] + self._parser.markers.get(token, "")).fields()
            if self._parser.held_size < self._tail[0] or len(delta) > 1 or delta["text"]:
                self._tail = (0, {})
        passed = self._stops.add(delta["text"] + self._stand_ins.get(token, ""))
        return delta | {"text": self._visible(passed)}

    def tail(self, final: bool) -> dict[str, Any]:
        """The delta of what is held back, if the reply ends here. Nothing may follow `final`.

        Until then a long one is renewed only as it grows by an eighth, to keep the work linear.
        """
        held, (last_held, last) = self._parser.held_size if self._parser else 0, self._tail
        if not final and _SHORT_TAIL < last_held <= held < last_held * 9 / 8:
            return last
        tail: dict[str, Any] = {"text": self._detokenizer.held}
        if self._parser:
            tail = self._parser.ending_with(tail["text"], final).fields()
        tail["text"] = self._visible(self._stops.ending_with(tail["text"]))
        if self._stops.matched:
            tail["stop_sequence"] = self._as_given[self._stops.matched]
        self._tail = (held, tail)
        return tail

    def would_stop(self, tokens: Sequence[int | None]) -> bool:
        """Whether adding `tokens` is certain to reach a stop string."""
        if not self._stops.has_stops:
            return False
        if any(token in self._stop_tokens for token in tokens):
            return True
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
        return self._visible(self._stops.ending_with(text)).replace(_HOLE, MASK_TEXT)

    def _visible(self, text: str) -> str:
        return text.translate(self._unseen) if self._unseen else text
