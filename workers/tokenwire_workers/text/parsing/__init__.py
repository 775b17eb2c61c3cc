"""From the text of a chat reply to its answer, thinking and tool calls."""
