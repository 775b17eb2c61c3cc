"""Structured output: which tokens a schema, regex, grammar or tool call allows next."""

import json
import threading
from collections.abc import Collection
from typing import Any

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from tokenwire.errors import TokenwireError, invalid
from tokenwire.request import Request, Tool
from tokenwire_workers.batch import Mask
from tokenwire_workers.text.tag_parser import CALL_CLOSE, CALL_OPEN

# Given the choice, a model can fill its whole reply with white space.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPEN_ENDED = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")
_QUIET = LLParserLimits(verbose_errors=False)  # a verbose error quotes the reply


class Constraint:
    """Follows one reply through its grammar, and bans the tokens that would leave it."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def fits(self, token: int) -> bool:
        """Whether `token` may come next. Far cheaper than a mask."""
        return self._matcher.validate_tokens([token]) == 1

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def banned(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if self._matcher.is_error() or not allowed.any():
            reason = _first_line(self._matcher.get_error()) or "no token fits"
            message = f"the reply can't be continued within its grammar: {reason}"
            raise TokenwireError("constraint_violation", message)
        return ~allowed


class GrammarCompiler:
    """Compiles what a request asks of its reply into a constraint on one model's tokens."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        self._trie: LLTokenizer | None = None
        self._building = threading.Lock()

    def compile(self, request: Request) -> Constraint | None:
        """May take a second, but lets go of the GIL meanwhile."""
        fields = [f for f in ("json_schema", "regex", "grammar") if getattr(request, f) is not None]
        if not fields and not request.must_call:
            return None
        field = "tools" if request.must_call else fields[0]
        try:
            matcher = LLMatcher(self._tokens(), self._source(request), log_level=0, limits=_QUIET)
            matcher.compute_bitmask()  # the first mask does much of the work
            problem = matcher.get_error()
        except Exception as error:  # the converter of GBNF raises plain exceptions
            problem = str(error) or type(error).__name__
        if problem and field != "tools" and request.callable_tools:
            without_tools = request.model_copy(update={"tools": []})
            self.compile(without_tools)  # raises if the format is at fault
            field = "tools"
        if problem:
            raise invalid(f"{field}: can't be compiled: {_first_line(problem)}", field)
        return Constraint(matcher, self._vocab_size)

    def _tokens(self) -> LLTokenizer:
        with self._building:  # on first use, since it takes tens of megabytes
            if self._trie is None:
                size = max(self._vocab_size, len(self._tokenizer))
                self._trie = llguidance.hf.from_tokenizer(self._tokenizer, size, self._eos_ids)
        return self._trie

    def _source(self, request: Request) -> str:
        grammars: list[dict[str, Any]] = []
        if not request.must_call:
            if request.json_schema is not None:
                answer = LLMatcher.grammar_from_json_schema(_laid_out(request.json_schema))
            elif request.regex is not None:
                answer = LLMatcher.grammar_from_regex(request.regex)
            else:
                answer = grammar_from("gbnf", request.grammar or "")  # Lark passes through
            if not request.callable_tools:
                return answer
            grammars = [_single(answer) | {"name": "answer"}]
        calls = {"lark_grammar": self._calls(request, "| @answer" if grammars else "")}
        return json.dumps({"grammars": [calls, *grammars]})

    def _calls(self, request: Request, otherwise: str) -> str:
        several = request.parallel_tool_calls and not isinstance(request.tool_choice, Tool)
        more = ' ("\\n" call)*' if several else ""
        heads, schemas = [], []
        for index, tool in enumerate(request.callable_tools):
            head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": '
            heads.append(f"{json.dumps(head, ensure_ascii=False)} arguments{index}")
            schema = _closed({"type": "object"} | (tool.parameters or {"properties": {}}))
            schemas.append(f"arguments{index}: %json {json.dumps(_laid_out(schema))}")
        return "\n".join(
            [
                f"start: call{more} {otherwise}",
                f'call: {self._tag(CALL_OPEN)} "\\n" body "}}\\n" {self._tag(CALL_CLOSE)}',
                f"body: {' | '.join(heads)}",
                *schemas,
            ]
        )

    def _tag(self, tag: str) -> str:
        """The model's own token for a tag, if it has one."""
        token = self._tokenizer.get_added_vocab().get(tag)
        return json.dumps(tag) if token is None else f"<[{token}]>"


def _laid_out(schema: dict[str, Any]) -> dict[str, Any]:
    return {"x-guidance": _LAYOUT | {"coerce_one_of": True}} | schema


def _closed(schema: Any) -> Any:
    """Left free to add arguments that a function doesn't take, a model does."""
    if not isinstance(schema, dict) or "allOf" in schema:
        return schema
    closed = dict(schema)
    for key in ("properties", "$defs"):
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(member) for name, member in schema[key].items()}
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    if "properties" not in schema and isinstance(schema.get("anyOf"), list):
        closed["anyOf"] = [_closed(member) for member in schema["anyOf"]]
    if "properties" in schema and schema.keys().isdisjoint(_OPEN_ENDED):
        closed["additionalProperties"] = False
    return closed


def _single(grammar: str) -> dict[str, Any]:
    if not grammar.startswith("{"):
        return {"lark_grammar": grammar}
    single: dict[str, Any] = json.loads(grammar)["grammars"][0]
    return single


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:300]
