"""Reads JSON schemas: what they say, where their references lead, and the one walk over them."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "$id"}
COMBINERS = ("anyOf", "oneOf", "allOf")
SAME_VALUE = ("$ref", *COMBINERS)  # keywords whose schemas apply to the value that their own does
_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
NESTING = _MAPS | {"items", "prefixItems", "additionalItems", "additionalProperties", "contains"}
NESTING |= {*COMBINERS, "not", "if", "then", "else", "propertyNames"}
NESTING |= {"unevaluatedItems", "unevaluatedProperties"}
_EVERY_WAY = NESTING | {"$ref"}
_INDEX = re.compile("0|[1-9][0-9]{0,8}")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def members(schema: Json, keyword: str) -> Json:
    """The map under a keyword such as `properties`. Nothing has checked that it is one."""
    return found if isinstance(found := schema.get(keyword), dict) else {}


def required(schema: Json) -> list[str]:
    return [key for key in listed(schema.get("required")) if isinstance(key, str)]


def allowed_values(schema: Json) -> list[Any] | None:
    """Those of its `const` or `enum`, if it has either."""
    if "const" in schema:
        return [schema["const"]]
    return listed(schema["enum"]) if "enum" in schema else None


def resolve(reference: Any, root: Json) -> Any:
    """What a `$ref` points to within `root`, or None."""
    if not isinstance(reference, str):
        return None
    reference = reference.removeprefix(str(root.get("$id", "")).rstrip("#"))
    if reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(found, list):
            found = found[int(step)] if _INDEX.fullmatch(step) and int(step) < len(found) else None
        else:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            found = found.get(name) if isinstance(found, dict) else None
    return found


def walk(root: Json, *starts: Any, through: Collection[str] = _EVERY_WAY) -> Iterator[Json]:
    """Each schema that some keywords lead to, from `starts` or else from `root`.

    Each comes once, and before those within it. A chain or circle of references takes no stack.
    """
    seen: set[int] = set()
    waiting = list(starts or [root])
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in filter(through.__contains__, schema):
            if keyword == "$ref":  # which may lead under any key, such as `components`
                waiting.append(resolve(schema[keyword], root))
            elif keyword in _MAPS:
                waiting += members(schema, keyword).values()
            else:
                waiting += listed(schema[keyword])


def copied(schema: Json) -> Json:
    """A copy to change on a walk. Unlike `deepcopy`'s, no two of its parts are one object."""
    copy: Json = json.loads(json.dumps(schema))
    return copy


class ArgumentSchemas:
    """Finds what a tool's schema says of each argument."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._listed: dict[str, list[Any]] = {}
        self._others: list[tuple[Json, Any]] = []  # each is for the keys that its map lacks
        self._types: dict[tuple[int, ...], set[str]] = {}
        for branch in walk(root, through=SAME_VALUE):
            properties = members(branch, "properties")
            for key, schema in properties.items():
                self._listed.setdefault(key, []).append(schema)
            # A client's pattern could take for ever, so each is taken to match.
            patterned = members(branch, "patternProperties").values()
            others = [*patterned, branch.get("additionalProperties")]
            self._others += [(properties, each) for each in others if isinstance(each, dict)]

    def of(self, key: str) -> tuple[list[Json], set[str]]:
        """The schemas that may apply to an argument, and the types that they name."""
        schemas = [each for each in self._listed.get(key, ()) if isinstance(each, dict)]
        schemas += [each for properties, each in self._others if key not in properties]
        ids = tuple(map(id, schemas))
        if ids not in self._types:
            types = self._types[ids] = set()
            for each in walk(self.root, {"anyOf": schemas}, through=SAME_VALUE):
                types.update(map(str, listed(each.get("type", []))))
                types.update(map(type_of, allowed_values(each) or ()))
        return schemas, self._types[ids]
