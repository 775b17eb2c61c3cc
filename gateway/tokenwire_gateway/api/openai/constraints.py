"""The many ways in which a call can ask for a reply of a certain form."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import from_json

from tokenwire import limits
from tokenwire.errors import invalid
from tokenwire.request import GrammarText, Lenient, Refused, Schema

_ANY_OBJECT = {"type": "object"}
# `re.escape` is for Python's dialect alone.
_ESCAPES = {ord(mark): "\\" + mark for mark in "\\.+*?()|[]{}^$"}


class Constraint(NamedTuple):
    source: str  # the field of the call that asked for it
    option: Literal["json_schema", "regex", "grammar"]
    value: Any


def _parsed(schema: Any) -> Any:
    if isinstance(schema, str) and len(schema) <= limits.SCHEMA_BYTES:
        return from_json(schema) if schema else None
    return schema


def _few_enough(choices: list[str] | None) -> list[str] | None:
    if (size := sum(map(len, choices or ()))) > limits.SCHEMA_BYTES:
        raise ValueError(f"may have at most {limits.SCHEMA_BYTES} characters, got {size}")
    return choices


def _one_of(choices: list[str] | None) -> str | None:
    return "|".join(f"({each.translate(_ESCAPES)})" for each in choices or ()) or None


SchemaOrText = Annotated[Schema | None, BeforeValidator(_parsed)]
# llama-server's clients send "" for none.
Pattern = Annotated[GrammarText | None, BeforeValidator(lambda text: None if text == "" else text)]
Choices = Annotated[list[str] | None, Field(min_length=1), AfterValidator(_few_enough)]


class _NamedSchema(Lenient):
    name: str | None = None
    schema_: Schema | None = Field(None, alias="schema")


class Format(Lenient):
    """The form that a reply must have: any text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    schema_: Schema | None = Field(None, alias="schema")
    json_schema: _NamedSchema | None = None  # where chat has the schema

    def constraint(self, source: str) -> Constraint:
        schema = self.schema_
        if self.json_schema and self.json_schema.schema_ is not None:
            schema = self.json_schema.schema_
        if self.type == "json_schema" and schema is None:
            raise invalid(f"{source}: the type json_schema needs a schema", source)
        if self.type == "text" and schema is not None:
            raise invalid(f"{source}: a schema needs the type json_schema", source)
        if self.type == "json_object" and schema is None:
            schema = _ANY_OBJECT
        return Constraint(source, "json_schema", schema)


class StructuredOutputs(Lenient):
    json_: SchemaOrText = Field(None, alias="json")
    json_object: bool = False
    regex: Pattern = None
    choice: Choices = None
    grammar: Pattern = None
    structural_tag: Refused = None
    whitespace_pattern: Refused = None
    disable_additional_properties: Literal[False] = False


class Constraints(Lenient):
    """OpenAI's spelling, that of Tokenwire and llama-server, and vLLM's two."""

    response_format: Format = Format(type="text")
    json_schema: SchemaOrText = None
    regex: Pattern = None
    grammar: Pattern = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText = None
    guided_regex: Pattern = None
    guided_choice: Choices = None
    guided_grammar: Pattern = None

    def spellings(self) -> list[Constraint]:
        """All of them. One that the call doesn't use has the value None."""
        nested, inside = self.structured_outputs, "structured_outputs."
        any_object = _ANY_OBJECT if nested.json_object else None
        return [
            self.response_format.constraint("response_format"),
            Constraint("json_schema", "json_schema", self.json_schema),
            Constraint("regex", "regex", self.regex),
            Constraint("grammar", "grammar", self.grammar),
            Constraint(inside + "json", "json_schema", nested.json_),
            Constraint(inside + "json_object", "json_schema", any_object),
            Constraint(inside + "regex", "regex", nested.regex),
            Constraint(inside + "choice", "regex", _one_of(nested.choice)),
            Constraint(inside + "grammar", "grammar", nested.grammar),
            Constraint("guided_json", "json_schema", self.guided_json),
            Constraint("guided_regex", "regex", self.guided_regex),
            Constraint("guided_choice", "regex", _one_of(self.guided_choice)),
            Constraint("guided_grammar", "grammar", self.guided_grammar),
        ]

    def constraint(self) -> Constraint | None:
        asked = [each for each in self.spellings() if each.value is not None]
        # "Any object" adds nothing to a schema that is sent beside it.
        if any(each.option == "json_schema" and each.value != _ANY_OBJECT for each in asked):
            asked = [each for each in asked if each.value != _ANY_OBJECT]
        for other in asked[1:]:
            if other[1:] != asked[0][1:]:
                message = f"{other.source}: can't be enforced together with {asked[0].source}"
                raise invalid(message, other.source)
        return asked[0] if asked else None
