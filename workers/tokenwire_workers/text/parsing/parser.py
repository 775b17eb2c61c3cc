"""What every parser does: split a chat reply, as it comes, into answer, thinking and calls."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

# Where the prompt leaves a reply: before any thinking, within it, past it, or within the answer.
Opening = Literal["may think", "in thought", "no thought", "continued"]

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass
class Delta:
    """What a piece of text adds to each part of a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    def open_call(self, id_prefix: str, index: int, name: str, arguments: str) -> None:
        """Ids follow from the generation, so every worker gives the same."""
        call = {"index": index, "id": f"{id_prefix}{index}", "type": "function"}
        self.tool_calls.append(call | {"function": {"name": name, "arguments": arguments}})

    def extend_call(self, index: int, arguments: str) -> None:
        if self.tool_calls:
            self.tool_calls[-1]["function"]["arguments"] += arguments
        elif arguments:
            self.tool_calls.append({"index": index, "function": {"arguments": arguments}})

    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value or name == "text"}


class Parser(Protocol):
    """Reads one reply in one model's format."""

    markers: dict[int, str]  # special tokens that it must see, though they have no text
    closed_calls: int

    @property
    def held_size(self) -> int:
        """The characters that it holds until it knows what they are."""

    @property
    def is_thinking(self) -> bool: ...

    def add(self, text: str) -> Delta: ...

    def peek(self, text: str) -> str:
        """As much of the answer as `add` is certain to give for `text`."""

    def ending_with(self, text: str, final: bool) -> Delta:
        """What is still to come out if the reply ends with `text`. Only `final` may change it."""


def read_call(call: Any, tools: Collection[str]) -> tuple[str, str]:
    """The name and the arguments of a parsed call. Raises one of MALFORMED if it is none."""
    call = call.get("function", call)
    if call["name"] not in tools:
        raise LookupError("no such tool")
    has_other_keys = (
        call.keys() - {"name", "id", "type"} or call.get("type", "function") != "function"
    )
    if has_other_keys and call.keys().isdisjoint(("arguments", "parameters")):
        raise LookupError("an object that only happens to have a tool's name")
    given = call.get("arguments", call.get("parameters")) or {}
    arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    arguments.encode()  # an escape may have made a lone surrogate
    return call["name"], arguments
