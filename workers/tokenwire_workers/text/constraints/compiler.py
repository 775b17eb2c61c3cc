"""Compiles what a request asks of its reply into a constraint."""

import json
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import astuple, replace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tokenwire.errors import invalid
from tokenwire.request import Function, Request, Tool
from tokenwire_workers.text.constraints.constraint import Constraint, StrictCalls, explain
from tokenwire_workers.text.constraints.gbnf import gbnf_to_lark, is_lark
from tokenwire_workers.text.constraints.lark import laid_out, with_enforced_schemas
from tokenwire_workers.text.constraints.normalising import closed
from tokenwire_workers.text.constraints.reply_grammar import ReplyGrammar
from tokenwire_workers.text.constraints.threads import call_with_deep_stack
from tokenwire_workers.text.constraints.trie import build_trie
from tokenwire_workers.text.forms import CALL_FORMS, HERMES, THINKING_FORMS, ReplyFormat
from tokenwire_workers.text.parsing.form_parser import FormParser
from tokenwire_workers.text.parsing.parser import Opening, Parser
from tokenwire_workers.text.schemas import Json

log = logging.getLogger(__name__)

_LIMITS = LLParserLimits(
    verbose_errors=False,  # a verbose error quotes the reply
    max_items_in_row=10_000,  # an optional property takes four
    step_max_items=250_000,
)
# A caller's grammar may be ambiguous, and then each item costs more the more of them there are.
_GRAMMAR_LIMITS = LLParserLimits(
    verbose_errors=False, max_items_in_row=2_000, step_max_items=50_000
)
_ANY_OBJECT = {"type": "object"}


class GrammarCompiler:
    """Compiles grammars for one model's tokens. Each may take a second, but lets go of the GIL."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._trie: LLTokenizer | None = None
        self._markers: dict[str, int] = {}
        try:  # at start-up, since it holds the GIL for long enough that leases would lapse
            size = max(vocab_size, len(tokenizer))
            self._trie = trie = build_trie(tokenizer, size, eos_ids)
        except ValueError as error:
            self._why_not = f"this model's tokenizer can't be constrained: {explain(str(error))}"
            log.warning(self._why_not)
            return
        forms = str([astuple(form) for form in (*CALL_FORMS, *THINKING_FORMS)])
        self._markers = {
            text: token
            for text, token in tokenizer.get_added_vocab().items()
            if text in forms and trie.is_special_token(token) and token not in eos_ids
        }

    def compile(
        self, request: Request, format: ReplyFormat, opening: Opening
    ) -> tuple[Constraint | None, ReplyFormat]:
        """The constraint on a whole reply, if there is one, and the format that it is in."""
        fields = [f for f in ("json_schema", "regex", "grammar") if getattr(request, f) is not None]
        if not fields and not request.must_call:
            return None, format
        field = "tools" if request.must_call else fields[0]
        limits = _GRAMMAR_LIMITS if field == "grammar" else _LIMITS
        matcher = self._matcher(lambda: self._source(request, format, opening), limits)
        if isinstance(matcher, str) and request.callable_tools and format.calls.arguments:
            # JSON can be held to more of a schema than bare values can.
            log.info("calls are constrained as %s, because of: %s", HERMES.name, matcher)
            return self.compile(request, replace(format, calls=HERMES), opening)
        if isinstance(matcher, str):
            if field != "tools" and request.callable_tools:
                without_tools = request.model_copy(update={"tools": []})
                self.compile(without_tools, format, opening)  # raises if the format is at fault
                field = "tools"
            raise invalid(f"{field}: can't be compiled: {matcher}", field)
        return Constraint(matcher, self._vocab_size, self._eos_ids), format

    def strict_calls(
        self, request: Request, format: ReplyFormat, parser: Parser
    ) -> Constraint | None:
        """A strict tool whose schema can't be compiled runs unchecked."""
        strict = {tool.name: _arguments(tool) for tool in request.callable_tools if tool.strict}
        if not strict:
            return None
        if not isinstance(parser, FormParser):
            log.warning("strict tools run unchecked: their form is the tokenizer's own")
            return None
        free = dict.fromkeys((tool.name for tool in request.callable_tools), _ANY_OBJECT)
        matcher = self._one_call(format, free | strict)
        if isinstance(matcher, str):
            for name in list(strict):
                if isinstance(problem := self._one_call(format, {name: strict[name]}), str):
                    log.warning("the strict tool %s runs unchecked: %s", name, problem)
                    del strict[name]
            if not strict:
                return None
            matcher = self._one_call(format, free | strict)
        if isinstance(matcher, str):
            log.warning("strict tools run unchecked: %s", matcher)
            return None
        return StrictCalls(matcher, self._vocab_size, self._eos_ids, parser, strict, self._tokenize)

    def _one_call(self, format: ReplyFormat, tools: dict[str, Json]) -> LLMatcher | str:
        return self._matcher(ReplyGrammar(format, self._markers, tools).one_call, _LIMITS)

    def _matcher(self, write_source: Callable[[], str], limits: LLParserLimits) -> LLMatcher | str:
        """A matcher, or why there can be none."""
        if not (trie := self._trie):
            return self._why_not

        def build() -> LLMatcher:
            matcher = LLMatcher(trie, write_source(), log_level=0, limits=limits)
            matcher.compute_bitmask()  # the first mask does much of the work
            return matcher

        try:
            matcher = call_with_deep_stack(build)
        except Exception as error:  # GBNF's converter raises plain ones; a bad schema, any kind
            return explain(str(error) or type(error).__name__)
        return explain(matcher.get_error()) if matcher.is_error() else matcher

    def _source(self, request: Request, format: ReplyFormat, opening: Opening) -> str:
        answer = None if request.must_call else _answer(request)
        tools = {tool.name: _arguments(tool) for tool in request.callable_tools}
        if answer and not tools and not (format.thinks and request.messages):
            return answer
        several = request.parallel_tool_calls and not isinstance(request.tool_choice, Tool)
        grammar = ReplyGrammar(format, self._markers, tools)
        grammars = [{"lark_grammar": grammar.reply(opening, several, answer and "@answer")}]
        if answer:
            grammars.append(_single(answer) | {"name": "answer"})
        return json.dumps({"grammars": grammars})

    def _tokenize(self, text: str) -> list[int]:
        assert self._trie
        markers = "|".join(map(re.escape, self._markers)) or "(?!)"
        ids: list[int] = []
        for run in re.split(f"({markers})", text):
            ids += [self._markers[run]] if run in self._markers else self._trie.greedy_tokenize(run)
        return ids


def _answer(request: Request) -> str:
    if request.json_schema is not None:
        return LLMatcher.grammar_from_json_schema(json.dumps(laid_out(request.json_schema)))
    if request.regex is not None:
        return LLMatcher.grammar_from_regex(request.regex)
    grammar = request.grammar or ""
    return with_enforced_schemas(grammar) if is_lark(grammar) else gbnf_to_lark(grammar)


def _arguments(tool: Function) -> Json:
    return closed(_ANY_OBJECT | (tool.parameters or {"properties": {}}))


def _single(grammar: str) -> dict[str, Any]:
    if not grammar.startswith("{"):
        return {"lark_grammar": grammar}
    single: dict[str, Any] = json.loads(grammar)["grammars"][0]
    return single
