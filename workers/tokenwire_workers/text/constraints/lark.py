"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from tokenwire_workers.text.constraints.normalising import normalised
from tokenwire_workers.text.constraints.numbers import hold_numbers
from tokenwire_workers.text.schemas import Json

ANY_TEXT = "/(?s:.*)/"
# Given the choice, a model can fill its whole reply with white space.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CALL_ID = "/[a-zA-Z0-9]{9}/"
_LONGEST = 2**23  # characters
# The start of a schema, or a string, regex or comment, which may spell one.
_SCHEMA_OR_TEXT = re.compile(r'(%json\s*)(?=\{)|"(?:\\.|[^"\\])*"?|(?://|#).*|/(?:\\.|[^/\\])*/?')


class InexpressibleError(Exception):
    """A schema asks for something that can't be held to in this form of call."""


class Lark:
    """Gathers rules and terminals, and gives the name of each."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markers that the model has a token for, which no text can match."""
        self._tokens = tokens
        self._breaks = re.compile("(" + "|".join(map(re.escape, ["\n?", *tokens])) + ")")
        self._lines: list[str] = []
        self._names = self._size = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, stem: str = "rule") -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def rule(self, body: str, name: str | None = None) -> str:
        name = name or self.new_name()
        self._lines.append(f"{name}: {body}")
        self._size += len(body)
        if self._size > _LONGEST:
            raise InexpressibleError("the grammar would be too large")
        return name

    def json(self, schema: Json) -> str:
        return self.rule(f"%json {json.dumps(laid_out(schema))}")

    def written(self, form: str, name: str = '""') -> str:
        """A written form, whose `{name}` matches the terminal expression `name`."""
        symbols = []
        for run in filter(None, self._breaks.split(form)):
            if run in self._tokens:
                symbols.append(f"<[{self._tokens[run]}]>")
            elif run == "\n?":
                symbols.append('"\\n"?')
            else:  # one terminal, since the lexer can't take back what it has read
                holes = {"{name}": f"({name})", "{id}": _CALL_ID}
                parts = filter(None, re.split(r"(\{name\}|\{id\})", run))
                body = " ".join(holes.get(part) or literal(part) for part in parts)
                symbols.append(self.rule(body, self.new_name("TEXT")))
        return " ".join(symbols)

    def text_until(self, end: str, shape: str = ANY_TEXT) -> str:
        """Text of a `shape`, and then the marker `end`, which the text can't spell out."""
        spelt = f"{ANY_TEXT} {literal(end.strip())} {ANY_TEXT}"
        return self.written("{name}" + end, f"({shape}) & ~({spelt})")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(options: Iterable[str]) -> str:
    return "(" + " | ".join(option or '""' for option in options) + ")"


def laid_out(schema: Json) -> Json:
    return _enforced({"x-guidance": _LAYOUT | {"coerce_one_of": True}} | schema)


def with_enforced_schemas(source: str) -> str:
    """A caller's own Lark, with each `%json` in it held to what any other schema is."""
    parts, done, at = [], 0, 0
    while found := _SCHEMA_OR_TEXT.search(source, at):
        at = found.end()
        if found[1]:
            parts.append(source[done:at])
            schema, done = json.JSONDecoder().raw_decode(source, at)
            parts.append(json.dumps(_enforced(schema)))
            at = done
    return "".join(parts) + source[done:]


def _enforced(schema: Json) -> Json:
    schema = normalised(schema)
    hold_numbers(schema)
    options = schema.get("x-guidance")
    if isinstance(options, dict) and options.get("lenient"):
        # It would drop the keywords that can't be enforced. Its reading of `oneOf` is ours too.
        schema = schema | {"x-guidance": options | {"lenient": False, "coerce_one_of": True}}
    return schema
