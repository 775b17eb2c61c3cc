"""Makes the parser for a reply, from its model's format and where its prompt left off."""

import hashlib
from dataclasses import astuple
from functools import cache
from typing import Any

from tokenwire.bus.messages import Claim
from tokenwire.errors import invalid
from tokenwire.request import Request
from tokenwire_workers.text.forms import DECLARED, FIRST_RELEASE, ReplyFormat
from tokenwire_workers.text.parsing.declared_parser import (
    DeclaredParser,
    thinking_field,
    thought_closer,
    words_of,
)
from tokenwire_workers.text.parsing.form_parser import FormParser
from tokenwire_workers.text.parsing.parser import Opening, Parser
from tokenwire_workers.text.vocabulary import Vocabulary

_PROMPT_TAIL = 256  # tokens: enough for whatever a template writes of the reply itself


class ParserFactory:
    """Makes a parser for each of one model's chat replies."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._declared = getattr(tokenizer, "response_template", None)
        self._special, self._ends = vocabulary.special, vocabulary.ends
        self._markers = cache(self._find_markers)
        self._encode = cache(lambda text: tokenizer.encode(text, add_special_tokens=False))

    def opening(self, request: Request, prompt_ids: list[int], format: ReplyFormat) -> Opening:
        opener, closer = format.thinking.opener, format.thinking.closer
        if not request.messages:
            return "no thought"
        if request.continue_final_message:
            last = request.messages[-1]
            begun = last.content.lstrip() or (opener if last.reasoning_content else "")
            return "in thought" if begun.startswith(opener) and closer not in begun else "continued"
        tail = self._tail(prompt_ids).rstrip()
        if tail.endswith(opener):
            return "in thought"
        return "no thought" if format.thinks and tail.endswith(closer) else "may think"

    def make(
        self,
        claim: Claim,
        prompt_ids: list[int],
        format: ReplyFormat,
        opening: Opening,
        constrained: bool,
    ) -> Parser | None:
        request = claim.request
        tools = {tool.name: tool.parameters or {} for tool in request.callable_tools}
        if not request.messages or (constrained and not tools and not format.thinks):
            return None
        id_prefix = "call_" + hashlib.sha256(claim.address.encode()).hexdigest()[:20]
        if self._declared and not constrained and format.calls in (DECLARED, FIRST_RELEASE.calls):
            described = [tool.model_dump(exclude_none=True) for tool in request.tools]
            tail = self._tail(prompt_ids)
            parser = self._tokenizer.get_response_parser(prefix=tail, tools=described)
            markers = self._markers(words_of(self._declared))
            return DeclaredParser(
                parser, self._declared, markers, self._ends, tools, id_prefix, format.calls.trims
            )
        forms = astuple(format) if tools else astuple(format.thinking)
        begun = request.messages[-1].content.strip()
        return FormParser(
            format,
            tools,
            "no thought" if constrained and not format.thinks else opening,
            markers=self._markers(str(forms)),
            id_prefix=id_prefix,
            constrained=constrained,
            midway=request.continue_final_message and begun != format.thinking.opener,
        )

    def thought_endings(
        self, request: Request, format: ReplyFormat, parser: Parser
    ) -> list[list[int]]:
        """The tokens that end a first thought, and those that end any later one."""
        if isinstance(parser, DeclaredParser):
            field = thinking_field(self._declared)
            closer = thought_closer(field) if field else ""
            if field and not closer and request.thinking_budget is not None:
                reason = "this model's response_template gives no text that ends a thought"
                raise invalid(f"thinking_budget: {reason}", "thinking_budget")
            return [self._encode(closer)] if closer else []
        form = format.thinking
        # Where a header says what follows, the model may choose a call, but only once.
        to_answer = self._encode(form.closer + form.turn + form.answer_heads[0])
        to_choice = self._encode(form.closer + form.turn)
        return [to_choice if request.callable_tools else to_answer, to_answer]

    def _tail(self, prompt_ids: list[int]) -> str:
        tail: str = self._tokenizer.decode(prompt_ids[-_PROMPT_TAIL:])
        return tail

    def _find_markers(self, forms: str) -> dict[int, str]:
        return {token: text for token, text in self._special.items() if text and text in forms}
