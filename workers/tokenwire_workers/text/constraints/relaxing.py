"""Leaves out of a tool's schema what no grammar can hold a call to, and keeps the rest."""

import json
from collections.abc import Collection

from llguidance import LLMatcher

from tokenwire_workers.text.constraints.normalising import REFUSED_FOR
from tokenwire_workers.text.schemas import NESTING, Json, copied, listed, members, walk

_DEFINITIONS = ("$defs", "definitions")
_BEYOND_JSON = {"not", "if", "then", "else", "unevaluatedProperties"}.union(*REFUSED_FOR.values())
BEYOND_BARE = _BEYOND_JSON | {"allOf", "patternProperties", "prefixItems"}
BEYOND_BARE |= {"minProperties", "maxProperties"}
# A keyword that speaks of whatever another leaves over must go with that other.
_GOES_WITH = {"patternProperties": "additionalProperties", "prefixItems": "items"}


def relaxed(schema: Json, is_bare: bool = False) -> Json:
    """A copy that allows all that `schema` does. `is_bare` if arguments are not written as JSON."""
    root = copied(schema)
    for each in list(walk(root)):
        dropped = each.keys() & (BEYOND_BARE if is_bare else _BEYOND_JSON)
        if len(listed(each.get("allOf", []))) == 1:
            dropped.discard("allOf")
        if "pattern" in each and not _compiles({"type": "string", "pattern": each["pattern"]}):
            dropped.add("pattern")
        patterns: Json = {key: {} for key in members(each, "patternProperties")}
        if patterns and not _compiles({"type": "object", "patternProperties": patterns}):
            dropped.add("patternProperties")
        for keyword in dropped:
            each.pop(keyword)
            each.pop(_GOES_WITH.get(keyword, keyword), None)
    return root


def holding_only(schema: Json, keys: Collection[str]) -> Json:
    """The schema in which only these properties are restricted."""
    properties = members(schema, "properties")
    held: Json = {key: properties[key] if key in keys else {} for key in properties}
    kept = schema | {"properties": held}
    used = set(map(id, walk(kept, through={"$ref", *NESTING} - {*_DEFINITIONS})))
    for keyword in filter(schema.__contains__, _DEFINITIONS):
        kept[keyword] = {k: v for k, v in members(schema, keyword).items() if id(v) in used}
    return kept


def _compiles(schema: Json) -> bool:
    return not LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
