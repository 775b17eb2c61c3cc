"""What JSON schemas say, and the changes that make them fit for a grammar."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "$id"}
_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6"}
_FORMATS |= {"uuid", "uri"}  # those that llguidance checks; any other is only a remark
_OPEN_ENDED = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_SCHEMA_VALUES = {"items", "prefixItems", "additionalItems", "additionalProperties", "contains"}
_SCHEMA_VALUES |= {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames"}
_SCHEMA_VALUES |= {"unevaluatedItems", "unevaluatedProperties"}
_ONLY_FOR = {
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": ("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def resolve(reference: Any, root: Json) -> Any:
    """What a `$ref` points to within `root`, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): member for index, member in enumerate(found)}
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    return found


def argument_types(parameters: Json, key: str) -> set[str]:
    """The types that one of a tool's arguments may have: none, if its schema doesn't say."""
    listings = (branch.get("properties") for branch in _branches([parameters], parameters))
    schemas = [properties.get(key) for properties in listings if isinstance(properties, dict)]
    types: set[str] = set()
    for each in _branches(schemas, parameters):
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
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += listed(each.get(keyword))
    return list(found.values())


def rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """`schema` with `change` made to it and to every schema within it."""
    if isinstance(schema, list):
        return [rewritten(member, change) for member in schema]
    if not isinstance(schema, dict):
        return schema
    inner = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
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
    result = dict(schema)
    for key in ("properties", "$defs"):
        if isinstance(schema.get(key), dict):
            result[key] = {name: closed(member) for name, member in schema[key].items()}
    if "items" in schema:
        result["items"] = closed(schema["items"])
    if "properties" not in schema and isinstance(schema.get("anyOf"), list):
        result["anyOf"] = [closed(member) for member in schema["anyOf"]]
    if "properties" in schema and schema.keys().isdisjoint(_OPEN_ENDED):
        result["additionalProperties"] = False
    return result
