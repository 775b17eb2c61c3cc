"""What JSON schemas say, and the changes that make them fit for a grammar."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "$id"}
_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6"}
_FORMATS |= {"uuid", "uri"}  # those that llguidance checks; any other is only a remark
COMBINERS = ("anyOf", "oneOf", "allOf")
_OPEN_ENDED = ("additionalProperties", "patternProperties", "enum", "const", "$ref", *COMBINERS)
SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_SCHEMA_VALUES = {"items", "prefixItems", "additionalItems", "additionalProperties", "contains"}
_SCHEMA_VALUES |= {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames"}
_SCHEMA_VALUES |= {"unevaluatedItems", "unevaluatedProperties"}
_ONLY_FOR = {
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": ("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
}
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


def resolve(reference: Any, root: Json) -> Any:
    """What a `$ref` points to within `root`, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(found, list):
            found = found[int(step)] if _INDEX.fullmatch(step) and int(step) < len(found) else None
        else:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            found = found.get(name) if isinstance(found, dict) else None
    return found


def argument_schemas(parameters: Json, key: str) -> list[Json]:
    """The schemas that may apply to one of a tool's arguments."""
    found = []
    for branch in _branches([parameters], parameters):
        if key in (properties := members(branch, "properties")):
            found.append(properties[key])
        else:  # a client's pattern could take for ever, so each is taken to match
            found += members(branch, "patternProperties").values()
            found.append(branch.get("additionalProperties"))
    return [schema for schema in found if isinstance(schema, dict)]


def named_types(schemas: list[Json], root: Json) -> set[str]:
    types: set[str] = set()
    for each in _branches(schemas, root):
        values = [each["const"]] if "const" in each else listed(each.get("enum", []))
        types.update(map(str, listed(each.get("type", []))), map(type_of, values))
    return types


def _branches(schemas: list[Any], root: Json) -> list[Json]:
    """Some schemas, and all that they refer to or combine."""
    found: dict[int, Json] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(each := waiting.pop(), dict) and id(each) not in found:
            found[id(each)] = each
            waiting.append(resolve(each.get("$ref"), root))
            for keyword in COMBINERS:
                waiting += listed(each.get(keyword))
    return list(found.values())


def within(schema: Any) -> Iterator[Json]:
    """`schema` and every schema within it."""
    waiting = [schema]
    while waiting:
        if isinstance(each := waiting.pop(), dict):
            yield each
            for keyword in each.keys() & SCHEMA_MAPS:
                waiting += members(each, keyword).values()
            for keyword in each.keys() & _SCHEMA_VALUES:
                waiting += listed(each[keyword])


def rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """`schema` with `change` made to it and to every schema within it."""
    if isinstance(schema, list):
        return [rewritten(member, change) for member in schema]
    if not isinstance(schema, dict):
        return schema
    inner = dict(schema)
    for keyword, value in schema.items():
        if keyword in SCHEMA_MAPS and isinstance(value, dict):
            inner[keyword] = {name: rewritten(member, change) for name, member in value.items()}
        elif keyword in _SCHEMA_VALUES:
            inner[keyword] = rewritten(value, change)
    return change(inner)


def without_idle_keywords(schema: Json) -> Json:
    """llguidance refuses some keywords even where they restrict nothing."""
    cleaned: Json = rewritten(
        schema, lambda each: {key: value for key, value in each.items() if not _is_idle(key, each)}
    )
    return cleaned


def _is_idle(keyword: str, schema: Json) -> bool:
    value = schema[keyword]
    for kind, keywords in _ONLY_FOR.items():
        if keyword in keywords and kind not in listed(schema.get("type", kind)):
            return True
    match keyword:
        case "format":
            return str(value) not in _FORMATS
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "not":
            return value is False
        case "propertyNames":
            return _allows_all(value, type="string", minLength=0)
        case "unevaluatedItems" | "unevaluatedProperties":
            return _allows_all(value)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(
                each == [] or _allows_all(each) for each in value.values()
            )
        case "if" | "then" | "else":
            branches = (schema.get(branch, True) for branch in ("then", "else"))
            return "if" not in schema or all(map(_allows_all, branches))
        case "contains" | "minContains" | "maxContains":
            is_optional = schema.get("minContains") == 0 and "maxContains" not in schema
            return "contains" not in schema or is_optional
    return False


def _allows_all(schema: Any, **harmless: Any) -> bool:
    if not isinstance(schema, dict):
        return schema is True
    return all(key in ANNOTATIONS or (key, schema[key]) in harmless.items() for key in schema)


def closed(schema: Any) -> Any:
    """Left free to add arguments that a function doesn't take, a model does."""
    if not isinstance(schema, dict) or "allOf" in schema:
        return schema
    result, needed = dict(schema), dict.fromkeys(required(schema))
    may_close_defs = "$defs" in schema and not any(map(_adds_to_another, within(schema)))
    for key in ("properties", "$defs") if may_close_defs else ("properties",):
        if isinstance(schema.get(key), dict):
            result[key] = {name: closed(member) for name, member in schema[key].items()}
    if "items" in schema:
        result["items"] = closed(schema["items"])
    if "properties" not in schema and isinstance(schema.get("anyOf"), list):
        result["anyOf"] = [
            closed(member) if _lists(member, needed) else member for member in schema["anyOf"]
        ]
    if isinstance(schema.get("properties"), dict) and schema.keys().isdisjoint(_OPEN_ENDED):
        result["properties"] |= {key: {} for key in needed if key not in schema["properties"]}
        least = schema.get("minProperties")
        if not isinstance(least, int) or least <= len(result["properties"]):
            result["additionalProperties"] = False
    return result


def _lists(schema: Any, keys: Json) -> bool:
    return isinstance(schema, dict) and keys.keys() <= members(schema, "properties").keys()


def _adds_to_another(schema: Json) -> bool:
    """Whether it may ask for keys that a schema which it refers to doesn't list."""
    parts = [part for key in COMBINERS for part in listed(schema.get(key, []))]
    refers = any(isinstance(each, dict) and "$ref" in each for each in (schema, *parts))
    has_keys = "properties" in schema or "required" in schema
    return refers and (has_keys or len(listed(schema.get("allOf"))) > 1)
