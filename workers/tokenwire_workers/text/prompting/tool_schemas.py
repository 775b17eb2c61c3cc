"""Puts a tool's schema in its description, for a template that rewrites schemas and fails at it."""

import json
import re
from itertools import count
from typing import Any

from tokenwire_workers.text.prompting.template import PROBE, ChatTemplate, said
from tokenwire_workers.text.schemas import COMBINERS, NESTING, Json, copied, members, walk

NO_ARGUMENTS = {"type": "object", "properties": {}}
_MARK = re.compile(rf"{PROBE}(\d+)_")


def with_schemas_as_text(tools: list[Json]) -> list[Json]:
    """For a template that trips over a schema."""
    return [_with(_described(tool), parameters=NO_ARGUMENTS) for tool in tools]


def with_nothing_dropped(tools: list[Json], template: ChatTemplate) -> list[Json]:
    """Describes each tool of which the template would leave something out.

    A name may be in a prompt by chance, or be escaped there. So each gets a mark of its own, and
    one rendering of the marked tools answers for them all.
    """
    marker = _Marker()
    marked = [marker.tool(tool) for tool in tools]
    if not any(marks for _, marks in marked):
        return tools
    shown = set(_MARK.findall(template.try_render([said("user")], [tool for tool, _ in marked])))
    return [
        tool if marks <= shown else _described(tool)
        for tool, (_, marks) in zip(tools, marked, strict=True)
    ]


class _Marker:
    """Numbers what a model must see: names, values, descriptions, references and alternatives."""

    def __init__(self) -> None:
        self._numbers = map(str, count())
        self._marks: set[str] = set()

    def tool(self, tool: Json) -> tuple[Json, set[str]]:
        function, self._marks = tool["function"], set()
        schema = copied(members(function, "parameters"))
        if schema.get("description") == function.get("description"):  # as from a docstring
            schema.pop("description", None)
        for each in reversed(list(walk(schema, through=NESTING))):
            each |= self._marked(each)
        return _with(tool, parameters=schema) if self._marks else tool, self._marks

    def _marked(self, schema: Json) -> Json:
        marked: Json = {k: self._mark(schema[k]) for k in ("description", "$ref") if schema.get(k)}
        if "const" in schema and "enum" not in schema:
            marked["const"] = self._mark(schema["const"])
        if isinstance(values := schema.get("enum"), list):
            marked["enum"] = list(map(self._mark, values))
        if properties := members(schema, "properties"):
            marked["properties"] = {self._mark(key): each for key, each in properties.items()}
        for key in COMBINERS:
            if isinstance(parts := schema.get(key), list):
                marked[key] = list(map(self._part, parts))
        return marked

    def _part(self, part: Any) -> Any:
        """It may hold no more than a type, which can't be marked."""
        is_bare = isinstance(part, dict) and not part.get("description")
        return part | {"description": self._mark("")} if is_bare else part

    def _mark(self, value: Any) -> str:
        self._marks.add(number := next(self._numbers))
        return f"{value}{PROBE}{number}_"


def _described(tool: Json) -> Json:
    function = tool["function"]
    schema = json.dumps(function.get("parameters", NO_ARGUMENTS), ensure_ascii=False)
    text = f"{function.get('description', '')} Its arguments, as a JSON schema: {schema}"
    return _with(tool, description=text.lstrip())


def _with(tool: Json, **changes: Any) -> Json:
    return tool | {"function": tool["function"] | changes}
