"""The grammar of a whole reply in a model's own format: its thinking, then calls or an answer."""

import re
from collections.abc import Mapping

from tokenwire_workers.text.constraints.argument_grammar import ArgumentGrammar
from tokenwire_workers.text.constraints.lark import Lark, literal, one_of
from tokenwire_workers.text.forms import ReplyFormat, fill
from tokenwire_workers.text.parsing.parser import Opening
from tokenwire_workers.text.schemas import Json

_LINE_BREAKS = r"/\n{1,2}/?"
_AFTER_CALL = "/(?s:[^}].*)/?"  # the token that ends a call may go on, as `"}]` does
_JSON_WORD = re.compile(r'<[^>]*>|"[^"]*"|: |, |.')


class ReplyGrammar:
    """Writes one grammar. `tools` has the schema of each one's arguments."""

    def __init__(
        self, format: ReplyFormat, tokens: Mapping[str, int], tools: Mapping[str, Json]
    ) -> None:
        self._format = format
        self._tools = tools
        self._lark = Lark(tokens)

    def one_call(self) -> str:
        before = self._lark.written(self._format.calls.before)
        return self._lark.source(f"{before} {self._call()} {_AFTER_CALL}")

    def reply(self, opening: Opening, several_calls: bool, answer: str | None) -> str:
        """`answer` names the grammar of an answer, if the reply may be one."""
        lark, thinking = self._lark, self._format.thinking
        options = [self._calls(several_calls)] if self._tools else []
        if answer:
            heads = ("",) if opening in ("continued", "no thought") else thinking.answer_heads
            options.append(f"{one_of(map(lark.written, heads))} {answer}")
        return lark.source(f"{self._thought(opening)} {one_of(options)}")

    def _thought(self, opening: Opening) -> str:
        lark, thinking = self._lark, self._format.thinking
        if not self._format.thinks or opening in ("continued", "no thought"):
            return ""
        rest = f"{lark.text_until(thinking.closer)} {lark.written(thinking.turn) or _LINE_BREAKS}"
        if opening == "in thought":
            return rest
        return f"({'' if thinking.turn else _LINE_BREAKS} {lark.written(thinking.opener)} {rest})?"

    def _calls(self, several: bool) -> str:
        form, written, call = self._format.calls, self._lark.written, self._call()
        more = f"({written(form.between)} {call})*" if several and form.between is not None else ""
        return f"{written(form.before)} {call} {more} {written(form.after)}"

    def _call(self) -> str:
        lark, form = self._lark, self._format.calls
        bodies = []
        for name, schema in self._tools.items():
            heads = one_of(self._head(head, name) for head in form.heads)
            if form.arguments:
                bodies.append(
                    f"{heads} {ArgumentGrammar(lark, form.arguments, schema).arguments()}"
                )
            else:
                bodies.append(f"{heads} {lark.json(schema)}")
        return lark.rule(f"{one_of(bodies)} {one_of(map(lark.written, form.tails))}")

    def _head(self, head: str, name: str) -> str:
        form = self._format.calls
        if form.is_object and form.bare_pattern:
            # An answer in JSON begins as this call does, so the lexer must cut both alike.
            return " ".join(map(self._lark.written, _JSON_WORD.findall(fill(head, name))))
        return self._lark.written(head, literal(name))
