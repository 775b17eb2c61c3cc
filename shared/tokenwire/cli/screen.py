"""Final text in a terminal, with a draft after it that is redrawn in place."""

import shutil
import sys

from rich.cells import cell_len

from tokenwire.protocol import MASK_TEXT

# A model's words must not be able to drive the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})
_DIM, _PLAIN, _ERASE_BELOW = "\x1b[2m", "\x1b[0m", "\x1b[J"
_TAB = 8


class Screen:
    """The cursor rests where the final text ends. It starts at the left edge."""

    def __init__(self) -> None:
        self._column = 0
        self._has_draft = False

    def write(self, text: str) -> None:
        """Add final text, which ends the draft."""
        if sys.stdout.isatty():
            text = text.translate(_CONTROLS)
            width = shutil.get_terminal_size().columns
            for character in text:
                self._column = _advance(self._column, character, width)[0]
        print(_ERASE_BELOW * self._has_draft + text, end="", flush=True)
        self._has_draft = False

    def draw(self, draft: str) -> None:
        width, height = shutil.get_terminal_size()
        if self._column >= width:  # the cursor can't be put back past the edge
            self.write("\n")
        shown, column, rows = "", self._column, 0
        for character in draft.replace(MASK_TEXT, "░").translate(_CONTROLS):
            column, down = _advance(column, character, width)
            if rows + down >= height:  # what has scrolled off can't be erased
                break
            shown, rows = shown + character, rows + down
        # Relative moves, since a saved position goes wrong when the screen scrolls.
        up = f"\x1b[{rows}A" if rows else ""
        back = f"{up}\x1b[{self._column + 1}G"
        self._has_draft = True
        print(_ERASE_BELOW + _DIM + shown + _PLAIN + back, end="", flush=True)


def _advance(column: int, character: str, width: int) -> tuple[int, int]:
    """The cursor's column after a character, and how many rows it went down."""
    if character == "\n":
        return 0, 1
    if character == "\t":
        return max(column, min(width - 1, column + _TAB - column % _TAB)), 0
    size = cell_len(character)
    return (size, 1) if column + size > width else (column + size, 0)
