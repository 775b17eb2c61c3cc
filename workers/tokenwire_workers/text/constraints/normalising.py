"""The changes that make a schema fit for a grammar, whatever form the reply takes."""

from typing import Any

from tokenwire_workers.text.constraints.strings import FORMATS
from tokenwire_workers.text.schemas import (
    ANNOTATIONS,
    COMBINERS,
    SAME_VALUE,
    Json,
    copied,
    listed,
    members,
    required,
    resolve,
    walk,
)

_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_OPEN_ENDED = {"additionalProperties", "patternProperties", "enum", "const", "if"}
_OPEN_ENDED |= {*SAME_VALUE, *_DEPENDENCIES}
# Keywords that llguidance refuses, by the only type of value that they restrict.
REFUSED_FOR = {
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": ("propertyNames", *_DEPENDENCIES),
}


def normalised(schema: Json) -> Json:
    """A copy without the keywords that restrict nothing, some of which llguidance would refuse."""
    root = copied(schema)
    for each in reversed(list(walk(root))):  # a keyword may be idle once those within it have gone
        for keyword in [keyword for keyword in each if _is_idle(keyword, each)]:
            del each[keyword]
    return root


def _is_idle(keyword: str, schema: Json) -> bool:
    value = schema[keyword]
    for kind, keywords in REFUSED_FOR.items():
        if keyword in keywords and kind not in listed(schema.get("type", kind)):
            return True
    match keyword:
        case "format":
            return str(value) not in FORMATS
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


def closed(schema: Json) -> Json:
    """Normalised for a tool. Left free to add arguments that it doesn't take, a model does."""
    root = normalised(schema)
    schemas, waiting, seen = list(walk(root)), [root], set()
    if "allOf" not in root and not any(map(_adds_to_another, schemas)):
        waiting += [resolve(each.get("$ref"), root) for each in schemas]
        waiting += [each for each in schemas[1:] if "$anchor" in each or "$id" in each]
    if joined := list(filter(_joins, schemas)):  # another schema may add keys to these
        seen = {id(resolve(each.get("$ref"), root)) for each in walk(root, *joined)} - {id(root)}
        seen |= {id(part) for each in joined for part in listed(each.get("allOf"))}
    while waiting:
        if isinstance(each := waiting.pop(), dict) and "allOf" not in each and id(each) not in seen:
            seen.add(id(each))
            waiting += _close(each)
    return root


def _close(schema: Json) -> list[Any]:
    """Bars the keys that it doesn't list, and gives the schemas within it to close next."""
    needed, properties = required(schema), members(schema, "properties")
    inner = [*properties.values(), schema.get("items")]
    if "properties" not in schema:
        options = [each for each in listed(schema.get("anyOf")) if isinstance(each, dict)]
        inner += [each for each in options if members(each, "properties").keys() >= set(needed)]
    elif schema.keys().isdisjoint(_OPEN_ENDED):
        properties |= {key: {} for key in needed if key not in properties}
        least = schema.get("minProperties")
        if not isinstance(least, int) or least <= len(properties):
            schema["additionalProperties"] = False
    return inner


def _joins(schema: Json) -> bool:
    """Whether it applies several schemas to one value, or to the values within it."""
    has_own = not schema.keys().isdisjoint(("properties", "items"))
    combines = not schema.keys().isdisjoint(COMBINERS)
    return len(listed(schema.get("allOf"))) > 1 or (has_own and combines)


def _adds_to_another(schema: Json) -> bool:
    """Whether it may ask for keys that a schema which it refers to doesn't list."""
    parts = [part for key in COMBINERS for part in listed(schema.get(key, []))]
    refers = any(isinstance(each, dict) and "$ref" in each for each in (schema, *parts))
    has_keys = not schema.keys().isdisjoint(("properties", "required", "minProperties"))
    joins = len(schema.keys() & SAME_VALUE) > 1 or len(listed(schema.get("allOf"))) > 1
    return refers and (has_keys or joins)
