"""A JSON schema as a grammar of arguments that are not written as JSON.

llguidance does whatever is JSON within them. This adds keys, bare strings and their nesting.
"""

import json
from typing import Any

from llguidance import regex_to_lark

from tokenwire_workers.text.constraints.lark import (
    ANY_TEXT,
    InexpressibleError,
    Lark,
    literal,
    one_of,
)
from tokenwire_workers.text.constraints.relaxing import BEYOND_BARE
from tokenwire_workers.text.constraints.strings import FORMATS, whole_match
from tokenwire_workers.text.forms import Pairs, Quoted
from tokenwire_workers.text.schemas import (
    ANNOTATIONS,
    SAME_VALUE,
    Json,
    allowed_values,
    copied,
    listed,
    resolve,
    type_of,
    walk,
)

_SPARE_STEPS = 1000
_CONSTANTS: dict[str, tuple[bool | None, ...]] = {"boolean": (True, False), "null": (None,)}
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]


class ArgumentGrammar:
    """Writes the rules for one tool's arguments, or raises `InexpressibleError`."""

    def __init__(self, lark: Lark, form: Pairs | Quoted, root: Json) -> None:
        self._lark = lark
        self._form = form
        self._root = root
        self._rules: dict[str, str] = {}  # by schema, which also ends a recursive one
        # Alternatives that refer to alternatives multiply, so a short schema could take for ever.
        self._steps_left = _SPARE_STEPS + len(json.dumps(root))

    def arguments(self) -> str:
        if isinstance(self._form, Quoted):
            return self._value(self._root)
        return one_of(map(self._members, self._branches(self._root)))

    def _branches(self, schema: Any) -> list[Json]:
        """Alternatives to `schema` that each have one type, and refer to no other schema."""
        self._steps_left -= 1
        if self._steps_left < 0:
            raise InexpressibleError("too many alternatives")
        if not isinstance(schema, dict):
            return self._branches({}) if schema else []
        for keyword in SAME_VALUE:
            if keyword not in schema or (keyword == "allOf" and len(schema[keyword]) != 1):
                continue
            rest = {key: value for key, value in schema.items() if key != keyword}
            others = schema[keyword]
            if keyword == "$ref":
                others = [resolve(others, self._root)]
            return [each for other in others for each in self._branches(_merged(rest, other))]
        types = listed(schema.get("type", _ALL_TYPES))
        return [schema | {"type": kind} for kind in types]

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            name = self._rules[key] = self._lark.new_name()
            options = [each for branch in self._branches(schema) for each in self._options(branch)]
            if not options:
                raise InexpressibleError("no value fits the schema")
            self._lark.rule(one_of(options), name)
        return self._rules[key]

    def _options(self, schema: Json) -> list[str]:
        form, kind = self._form, schema["type"]
        values = allowed_values(schema)
        if values is not None:
            kinds = (kind, "integer") if kind == "number" else (kind,)
            values = [value for value in values if type_of(value) in kinds]
            if not values:
                return []
        if kind == "string":
            return [self._string(schema, values)]
        if isinstance(form, Pairs):
            end = form.value_ends[0]
            options = [f"{self._json(schema)} {self._lark.written(end)}"]
            if kind in _CONSTANTS and "allOf" not in schema:
                # Some templates teach their model to write these as Python does. Each is one
                # terminal with its end, or the lexer would go on to read it as a string.
                constants = values or _CONSTANTS[kind]
                words = [literal(spell(each)) for each in constants for spell in (json.dumps, str)]
                options.append(self._lark.written("{name}" + end, one_of(words)))
            return options
        if kind not in ("object", "array"):
            return [self._json(schema)]
        if values:
            raise InexpressibleError("an enum of objects or arrays")
        return [f'"{{" {self._members(schema)} "}}"' if kind == "object" else self._array(schema)]

    def _json(self, schema: Json) -> str:
        if '"$ref"' not in json.dumps(schema):
            return self._lark.json(schema)
        moved = copied(schema | {"$defs": {"root": self._root}})
        root = moved["$defs"]["root"]
        for each in list(walk(root, moved)):
            each.pop("$id", None)
            if isinstance(each.get("$ref"), str):
                each["$ref"] = each["$ref"].replace("#", "#/$defs/root", 1)
        return self._lark.json(moved)

    def _string(self, schema: Json, values: list[str] | None) -> str:
        _check(schema)
        shapes = [one_of(map(literal, values))] if values else [ANY_TEXT]
        if "minLength" in schema or "maxLength" in schema:
            shapes.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if pattern := schema.get("pattern"):
            shapes.append(_regex(whole_match(pattern)))
        if "format" in schema:
            shapes.append(_regex(FORMATS[schema["format"]]))
        shape, form = " & ".join(shapes), self._form
        if isinstance(form, Pairs):
            return self._lark.text_until(form.value_ends[0], shape)
        return f"{self._lark.written(form.quote)} {self._lark.text_until(form.quote, shape)}"

    def _array(self, schema: Json) -> str:
        _check(schema)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if isinstance(schema.get("items"), list):
            raise InexpressibleError("a list of items")
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){more}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _members(self, schema: Json) -> str:
        _check(schema)
        required = dict.fromkeys(schema.get("required", ()))
        others = schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        is_quoted = isinstance(self._form, Quoted)
        comma = '","' if is_quoted else ""
        members = [
            (self._member(literal(key), properties[key]), key in required)
            for key in (sorted(properties, key=str.lower) if is_quoted else properties)  # as taught
            if properties[key] is not False or key in required
        ]
        if others is not False:
            unlisted = f" & ~{one_of(map(literal, properties))}" if properties else ""
            other = self._member(r"/[\w.-]{1,64}/" + unlisted, others)
            members.append((self._lark.rule(f"{other} ({comma} {other})*"), False))
        return self._some_of(members, comma) + ("" if required else "?") if members else ""

    def _member(self, key: str, schema: Any) -> str:
        form, lark = self._form, self._lark
        before, after = (form.key, form.gap) if isinstance(form, Pairs) else ("{name}:", "")
        return lark.rule(f"{lark.written(before, key)} {self._value(schema)} {lark.written(after)}")

    def _some_of(self, members: list[tuple[str, bool]], comma: str) -> str:
        """At least one member, and all that are required. Halving keeps the rules shallow."""
        if len(members) == 1:
            return members[0][0]
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        left, right = (self._some_of(half, comma) for half in halves)
        needs_left, needs_right = (any(needed for _, needed in half) for half in halves)
        body = f"{left} ({comma} {right})" + ("" if needs_right else "?")
        return self._lark.rule(body if needs_left else f"{body} | {right}")


def _merged(schema: Json, other: Any) -> Any:
    if other is None:
        raise InexpressibleError("a $ref that leads nowhere")
    if not isinstance(other, dict):
        return schema if other else False
    if any(schema[key] != other[key] for key in (schema.keys() & other.keys()) - ANNOTATIONS):
        raise InexpressibleError("two schemas that set one keyword")
    merged = schema | other
    for one, another in ((schema, other), (other, schema)):
        # What one says of the keys that it doesn't list also holds for those that the other lists.
        if "additionalProperties" in one and "properties" in another and "properties" not in one:
            merged["properties"] = {
                key: _merged({"allOf": [each]}, one["additionalProperties"])
                for key, each in another["properties"].items()
            }
    return merged


def _check(schema: Json) -> None:
    if keywords := BEYOND_BARE.intersection(schema):
        raise InexpressibleError(", ".join(sorted(keywords)))


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"
