"""Puts a tool's schema in its description, for a template that rewrites schemas and fails at it."""

import json
import re
from collections.abc import Iterator
from itertools import count

from tokenwire_workers.text.prompting.template import PROBE, ChatTemplate, said
from tokenwire_workers.text.schemas import COMBINERS, NESTING, Json, copied, listed, members, walk

NO_ARGUMENTS = {"type": "object", "properties": {}}
_MARK = re.compile(rf"{PROBE}\d+_")


def with_schemas_as_text(tools: list[Json]) -> list[Json]:
    """For a template that trips over a schema."""
    return [_with(_described(tool), parameters=NO_ARGUMENTS) for tool in tools]


def with_nothing_dropped(tools: list[Json], template: ChatTemplate) -> list[Json]:
    """Describes each tool of which the template would leave something out.

    A name may be in a prompt by chance, or be escaped there. So each gets a mark of its own, and
    one rendering of the marked tools answers for them all.
    """
    marks = (f"{PROBE}{number}_" for number in count())
    marked = [_marked(tool, marks) for tool in tools]
    wanted = [set(_MARK.findall(json.dumps(tool))) for tool in marked]
    if not any(wanted):
        return tools
    shown = set(_MARK.findall(template.try_render([said("user")], marked)))
    return [t if own <= shown else _described(t) for t, own in zip(tools, wanted, strict=True)]


def _marked(tool: Json, marks: Iterator[str]) -> Json:
    """Marks what a model must see: names, values, descriptions, references and alternatives."""
    if not (root := copied(members(tool["function"], "parameters"))):
        return tool
    if root.get("description") == tool["function"].get("description"):  # as from a docstring
        root.pop("description", None)
    for schema in reversed(list(walk(root, through=NESTING))):
        for keyword in filter(schema.get, ("description", "$ref")):
            schema[keyword] = f"{schema[keyword]}{next(marks)}"
        if "const" in schema and "enum" not in schema:
            schema["const"] = f"{schema['const']}{next(marks)}"
        if isinstance(values := schema.get("enum"), list):
            schema["enum"] = [f"{value}{next(marks)}" for value in values]
        if properties := members(schema, "properties"):
            schema["properties"] = {key + next(marks): each for key, each in properties.items()}
        for part in (part for keyword in COMBINERS for part in listed(schema.get(keyword))):
            if isinstance(part, dict) and not part.get("description"):
                part["description"] = next(marks)  # it may hold only a type, which takes no mark
    return _with(tool, parameters=root)


def _described(tool: Json) -> Json:
    function = tool["function"]
    schema = json.dumps(function.get("parameters", NO_ARGUMENTS), ensure_ascii=False)
    text = f"{function.get('description', '')} Its arguments, as a JSON schema: {schema}"
    return _with(tool, description=text.lstrip())


def _with(tool: Json, **changes: object) -> Json:
    return tool | {"function": tool["function"] | changes}
