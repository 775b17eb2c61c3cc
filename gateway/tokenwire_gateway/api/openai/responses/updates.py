"""Items of a Response's `input` that change the call's options. Nothing has been checked yet."""

from typing import Any

from tokenwire import limits
from tokenwire_gateway.api.answer import Json


def with_updates(call: Json) -> Json:
    changed: Json = {}
    updates: list[Json] = []
    for item in _objects(call.get("input")):
        if item.get("type") in ("additional_tools", "tool_search_output"):
            updates.append({"add": item.get("tools")})
        elif item.get("type") == "configuration_update":
            changed |= {name: item[name] for name in ("reasoning", "text") if item.get(name)}
            updates += _objects([item.get("tools")])
    if updates:
        changed["tools"] = _tools([{"replace": call.get("tools")}, *updates])
    return call | changed


def _tools(updates: list[Json]) -> list[Json]:
    defined: dict[str, Json] = {}
    offered: dict[str, Json] = {}
    for update in updates:
        if "replace" in update:
            offered = {}
        for tool in _objects(update.get("replace")) + _objects(update.get("add")):
            name = str(tool.get("name"))
            if name not in defined or tool.keys() - {"type", "name"}:  # else it is a reference
                # A search may find a few more of a namespace's tools each time.
                members = _objects(offered.get(name, {}).get("tools")) + _objects(tool.get("tools"))
                unique = list({str(each.get("name")): each for each in members}.values())
                defined[name] = tool | {"tools": unique[: limits.TOOLS + 1]} if members else tool
            offered[name] = defined[name]
        for tool in _objects(update.get("remove")):
            name = str(tool.get("namespace") or tool.get("name"))
            if (gone := offered.pop(name, None)) and tool.get("namespace"):
                rest = [m for m in _objects(gone.get("tools")) if m.get("name") != tool.get("name")]
                offered[name] = gone | {"tools": rest}
    return list(offered.values())


def _objects(values: Any) -> list[Json]:
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []
