"""A tool's arguments, which Anthropic's clients take only as a JSON object."""

from typing import Any

from pydantic_core import from_json

from tokenwire.errors import TokenwireError

# All is parsed again for each piece, so the pieces grow with it: that keeps the cost linear.
_PIECE_SHARE = 256


class ToolInput:
    """Lets through only what begins a JSON object: the SDK parses after each delta, and raises."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._sent = ""
        self._held = ""
        self._malformed = False

    def add(self, arguments: str) -> str:
        """What may be sent of the arguments, with these."""
        self._held += arguments
        return self.take() if len(self._held) > len(self._sent) // _PIECE_SHARE else ""

    def take(self) -> str:
        if self._malformed or not (self._sent or self._held.strip()):
            return ""
        self._malformed = _parse(self._sent + self._held, partial=True) is None
        if self._malformed:
            return ""
        piece, self._held = self._held, ""
        self._sent += piece
        return piece

    def value(self, cut_short: bool) -> dict[str, Any]:
        """The object. One that is not whole is an error, unless the reply says that it was cut."""
        text = self._sent if cut_short else (self._sent + self._held).strip()
        value = _parse(text or "{}", partial=cut_short)
        if value is None:
            message = f"the model's input for {self._name} is no JSON object; make the tool strict"
            raise TokenwireError("engine_error", message)
        return value


def _parse(text: str, partial: bool) -> dict[str, Any] | None:
    try:
        value = from_json(text, allow_partial=partial, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
