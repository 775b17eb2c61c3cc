"""Compiles what a request asks of its reply into a constraint."""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import astuple, replace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from tokenwire.errors import invalid
from tokenwire.request import Function, Request, Tool
from tokenwire_workers.text.constraints.constraint import Constraint, StrictCalls, explain
from tokenwire_workers.text.constraints.gbnf import gbnf_to_lark, is_lark
from tokenwire_workers.text.constraints.lark import laid_out, with_enforced_schemas
from tokenwire_workers.text.constraints.normalising import closed
from tokenwire_workers.text.constraints.relaxing import holding_only, relaxed
from tokenwire_workers.text.constraints.reply_grammar import ReplyGrammar
from tokenwire_workers.text.constraints.threads import call_with_deep_stack
from tokenwire_workers.text.constraints.trie import build_trie
from tokenwire_workers.text.forms import CALL_FORMS, HERMES, THINKING_FORMS, ReplyFormat
from tokenwire_workers.text.parsing.form_parser import FormParser
from tokenwire_workers.text.parsing.parser import Opening, Parser
from tokenwire_workers.text.schemas import Json, members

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
_MOST_TRIES = 24  # at compiling parts of schemas, to find the properties at fault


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
        whole = {tool.name: _arguments(tool) for tool in request.callable_tools}
        tools = _each_relaxed(whole)
        matcher = self._matcher(lambda: self._source(request, format, opening, tools), limits)
        if isinstance(matcher, str) and tools and format.calls.arguments:
            # JSON can be held to more of a schema than bare values can.
            log.info("calls are constrained as %s, because of: %s", HERMES.name, matcher)
            return self.compile(request, replace(format, calls=HERMES), opening)
        if isinstance(matcher, str):
            if field != "tools" and tools:
                without_tools = request.model_copy(update={"tools": []})
                self.compile(without_tools, format, opening)  # raises if the format is at fault
                field = "tools"
            reason = self._trie and self._fault_among(format, tools)
            raise invalid(f"{field}: can't be compiled: {reason or matcher}", field)
        constraint = Constraint(matcher, self._vocab_size, self._eos_ids)
        constraint.held_tools = {name for name in tools if tools[name] == whole[name]}
        return constraint, format

    def strict_calls(
        self, request: Request, format: ReplyFormat, parser: Parser
    ) -> Constraint | None:
        """Holds calls to as much of their schemas as it can. The rest is checked at their end."""
        strict = {tool.name: _arguments(tool) for tool in request.callable_tools if tool.strict}
        if not strict or not isinstance(parser, FormParser):
            return None
        strict = _each_relaxed(strict, is_bare=format.calls.arguments is not None)
        free = dict.fromkeys((tool.name for tool in request.callable_tools), _ANY_OBJECT)
        matcher = self._one_call(format, free | strict)
        if isinstance(matcher, str):
            tries = iter(range(_MOST_TRIES))
            for name, schema in list(strict.items()):
                if isinstance(self._one_call(format, {name: schema}), str):
                    faults = self._faulty_properties(format, name, schema, tries)
                    strict[name] = holding_only(
                        schema, members(schema, "properties").keys() - faults
                    )
                    if not faults or isinstance(self._one_call(format, {name: strict[name]}), str):
                        del strict[name]
            matcher = self._one_call(format, free | strict)
        if isinstance(matcher, str) or not strict:
            return None
        return StrictCalls(matcher, self._vocab_size, self._eos_ids, parser, strict, self._tokenize)

    def _fault_among(self, format: ReplyFormat, tools: dict[str, Json]) -> str | None:
        """Why the first tool that can't be compiled alone can't be, with its name."""
        for name, schema in tools.items():
            if isinstance(reason := self._one_call(format, {name: schema}), str):
                faults = self._faulty_properties(format, name, schema, iter(range(_MOST_TRIES)))
                for key, fault in faults.items():
                    if fault:
                        return f"the tool {name}, property {key[:100]!r}: {fault}"
                return f"the tool {name}: {reason}"
        return None

    def _faulty_properties(
        self, format: ReplyFormat, name: str, schema: Json, tries: Iterator[int]
    ) -> dict[str, str]:
        """Those that can't be compiled, each with why, and those for which no try was left."""
        if isinstance(self._one_call(format, {name: holding_only(schema, ())}), str):
            return {}  # the fault lies elsewhere
        faults: dict[str, str] = {}
        waiting = [list(members(schema, "properties"))]
        while waiting:
            keys = waiting.pop()
            if next(tries, None) is None:
                faults |= dict.fromkeys(keys, "")
                continue
            found = self._one_call(format, {name: holding_only(schema, set(keys))})
            if isinstance(found, str) and len(keys) > 1:
                waiting += [keys[len(keys) // 2 :], keys[: len(keys) // 2]]
            elif isinstance(found, str):
                faults |= dict.fromkeys(keys, found)
        return faults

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

    def _source(
        self, request: Request, format: ReplyFormat, opening: Opening, tools: dict[str, Json]
    ) -> str:
        answer = None if request.must_call else _answer(request)
        if answer and not tools and not (format.thinks and request.messages):
            return json.dumps({"grammars": [answer]})
        several = request.parallel_tool_calls and not isinstance(request.tool_choice, Tool)
        grammar = ReplyGrammar(format, self._markers, tools)
        reply = {"lark_grammar": grammar.reply(opening, several, "@answer" if answer else None)}
        return json.dumps({"grammars": [reply, answer | {"name": "answer"}] if answer else [reply]})

    def _tokenize(self, text: str) -> list[int]:
        assert self._trie
        markers = "|".join(map(re.escape, self._markers)) or "(?!)"
        ids: list[int] = []
        for run in re.split(f"({markers})", text):
            ids += [self._markers[run]] if run in self._markers else self._trie.greedy_tokenize(run)
        return ids


def _answer(request: Request) -> Json:
    """As one of llguidance's list of grammars."""
    if request.json_schema is not None:
        return {"json_schema": laid_out(request.json_schema)}
    if request.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(request.regex, '')}/"}
    text = request.grammar or ""
    return {"lark_grammar": with_enforced_schemas(text) if is_lark(text) else gbnf_to_lark(text)}


def _arguments(tool: Function) -> Json:
    return closed(_ANY_OBJECT | (tool.parameters or {"properties": {}}))


def _each_relaxed(tools: dict[str, Json], is_bare: bool = False) -> dict[str, Json]:
    def relax() -> dict[str, Json]:
        return {name: relaxed(schema, is_bare) for name, schema in tools.items()}

    return call_with_deep_stack(relax) if tools else {}
