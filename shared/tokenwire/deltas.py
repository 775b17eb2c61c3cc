"""Joins the deltas of a reply's events into its text, reasoning and tool calls."""

from collections.abc import Mapping
from typing import Any


class Parts:
    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[str, str, list[str]]] = []

    def add(self, event: Mapping[str, Any]) -> None:
        self._text.append(event.get("text", ""))
        if "reasoning" in event:
            self._reasoning.append(event["reasoning"])
        for delta in event.get("tool_calls", ()):
            if "id" in delta:
                self._calls.append((delta["id"], delta["function"]["name"], []))
            self._calls[delta["index"]][2].append(delta["function"]["arguments"])

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return [
            {"id": id, "type": "function", "function": {"name": name, "arguments": "".join(pieces)}}
            for id, name, pieces in self._calls
        ]

    def message(self) -> dict[str, Any]:
        """In OpenAI's chat form, which is also how it goes back into `messages`."""
        calls = self.tool_calls
        message = {"role": "assistant", "content": self.text or (None if calls else "")}
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return message | {name: value for name, value in optional.items() if value}
