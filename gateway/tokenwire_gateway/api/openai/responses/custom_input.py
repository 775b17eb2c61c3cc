"""A custom tool's input, read out of the `{"input": "..."}` that the model writes for it."""

import json
import re

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 256
# Not possessive: before 3.11.5, Python gets that wrong for a group.
_WHOLE_CHARACTERS = re.compile(
    r"""(?: [^"\\]
          | \\["\\/bfnrt]
          | \\u (?![dD][89a-fA-F]) [0-9a-fA-F]{4}
          | \\u [dD][89abAB][0-9a-fA-F]{2} \\u [dD][c-fC-F][0-9a-fA-F]{2}
        )*""",
    re.VERBOSE,
)


class CustomInput:
    """Decodes the text as it arrives. An escape that is cut in two waits for its other half."""

    def __init__(self) -> None:
        self._held = ""
        self._opened = False

    def add(self, arguments: str) -> str:
        self._held += arguments
        if not self._opened:
            if not (opening := _OPENING.match(self._held, 0, _LONGEST_OPENING)):
                return ""
            self._held, self._opened = self._held[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole  # it matches nothing too
        self._held = self._held[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text

    def rest(self) -> str:
        """At the end: what could not be decoded, as the model wrote it."""
        return "" if self._opened and self._held.startswith('"') else self._held
