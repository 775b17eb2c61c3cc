"""Picks the parser for a reply: the model's own if it declares one, else the common tags."""

import hashlib
import json
from collections.abc import Callable, Collection
from typing import Any

from tokenwire.bus.messages import Claim
from tokenwire_workers.text import tag_parser as parsing
from tokenwire_workers.text.detokenizer import Vocabulary
from tokenwire_workers.text.tag_parser import (
    MALFORMED,
    Delta,
    Parser,
    TagParser,
    open_call,
    read_call,
)

_PROMPT_TAIL = 256  # tokens: enough for whatever a template writes of the reply itself
_THINKING_FIELDS = {"thinking", "reasoning", "reasoning_content"}


class DeclaredParser:
    """transformers' parser for a `response_template`. A call comes whole, when it closes."""

    def __init__(
        self, parser: Any, markers: dict[int, str], tools: Collection[str], id_prefix: str
    ) -> None:
        self.markers = markers
        self.closed_calls = 0
        self._parser = parser
        self._tools = tools
        self._id_prefix = id_prefix
        self._call_text: str | None = None  # all that was fed since a call opened

    def add(self, text: str) -> Delta:
        return self._translate(lambda: self._parser.feed(text), text)

    def peek(self, text: str) -> str:
        return ""

    def ending_with(self, text: str, final: bool) -> Delta:
        if not final:
            return Delta(text)
        return self._translate(lambda: self._parser.feed(text) + self._parser.finalize()[1], text)

    def _translate(self, parse: Callable[[], list[dict[str, Any]]], text: str) -> Delta:
        delta = Delta()
        if self._parser is None:
            return Delta(text)
        if self._call_text is not None:
            self._call_text += text
        try:
            for event in parse():
                self._take(event, delta)
        except MALFORMED:
            # The parser can't go on after a malformed call. It and all after it stay text.
            delta.text += text if self._call_text is None else self._call_text
            self._parser = None
        return delta

    def _take(self, event: dict[str, Any], delta: Delta) -> None:
        kind, field = event["type"], event["field"]
        if field != "tool_calls":
            if kind == "region_chunk" and field in _THINKING_FIELDS:
                delta.reasoning += event["text"]
            elif kind == "region_chunk":
                delta.text += event["text"]
        elif kind == "region_open":
            self._call_text = ""
        elif kind == "region_chunk":
            self._call_text = self._call_text or event["text"]
        else:
            found = event["value"] if isinstance(event["value"], list) else [event["value"]]
            for call in [read_call(each, self._tools) for each in found]:
                delta.tool_calls.append(open_call(self._id_prefix, self.closed_calls, *call))
                self.closed_calls += 1
            self._call_text = None


class Parsers:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._declared = getattr(tokenizer, "response_template", None)
        special = vocabulary.special_tokens()
        self._special = {token: text for token, text in special.items() if token not in eos_ids}
        patterns = json.dumps(self._declared or {}, ensure_ascii=False).replace("\\", "")
        self._declared_markers = self._markers(patterns)
        self._think_markers = self._markers(parsing.THINK_OPEN + parsing.THINK_CLOSE)
        self._call_markers = self._markers(parsing.CALL_OPEN + parsing.CALL_CLOSE)

    def choose(self, claim: Claim, prompt_ids: list[int], constrained: bool) -> Parser | None:
        request = claim.request
        tools = {tool.name for tool in request.callable_tools}
        if not request.messages or (constrained and not tools):
            return None
        id_prefix = "call_" + hashlib.sha256(claim.address.encode()).hexdigest()[:20]
        tail = self._tokenizer.decode(prompt_ids[-_PROMPT_TAIL:])
        if self._declared and not constrained:
            described = [tool.model_dump(exclude_none=True) for tool in request.tools]
            parser = self._tokenizer.get_response_parser(prefix=tail, tools=described)
            return DeclaredParser(parser, self._declared_markers, tools, id_prefix)
        opened = tail.rstrip().endswith(parsing.THINK_OPEN)
        opening = "answer" if constrained else "think" if opened else "start"
        markers = self._think_markers | (self._call_markers if tools else {})
        return TagParser(markers, tools, id_prefix, opening)

    def _markers(self, patterns: str) -> dict[int, str]:
        return {token: text for token, text in self._special.items() if text and text in patterns}
