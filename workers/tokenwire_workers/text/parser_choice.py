"""Picks the parser for a reply: the model's own if it declares one, else the common tags."""

import hashlib
import json
from collections.abc import Collection
from typing import Any

from tokenwire.bus.messages import Claim
from tokenwire_workers.text.parser import Parser
from tokenwire_workers.text.response_template_parser import ResponseTemplateParser
from tokenwire_workers.text.tag_parser import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    TagParser,
)
from tokenwire_workers.text.vocabulary import Vocabulary

_PROMPT_TAIL = 256  # tokens: enough for whatever a template writes of the reply itself


class ParserFactory:
    """Makes a parser for each of one model's chat replies."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._declared = getattr(tokenizer, "response_template", None)
        special = vocabulary.special_tokens()
        self._special = {token: text for token, text in special.items() if token not in eos_ids}
        patterns = json.dumps(self._declared or {}, ensure_ascii=False).replace("\\", "")
        self._declared_markers = self._markers(patterns)
        self._think_markers = self._markers(THINK_OPEN + THINK_CLOSE)
        self._call_markers = self._markers(CALL_OPEN + CALL_CLOSE)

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
            return ResponseTemplateParser(parser, self._declared_markers, tools, id_prefix)
        opened = tail.rstrip().endswith(THINK_OPEN)
        opening = "answer" if constrained else "think" if opened else "start"
        markers = self._think_markers | (self._call_markers if tools else {})
        return TagParser(markers, tools, id_prefix, opening)

    def _markers(self, patterns: str) -> dict[int, str]:
        return {token: text for token, text in self._special.items() if text and text in patterns}
