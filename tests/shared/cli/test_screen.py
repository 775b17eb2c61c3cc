import sys

import pytest

from tokenwire.cli.screen import Screen


@pytest.mark.parametrize(
    ("final", "draft", "shown", "back"),
    [
        ("ab", "c<|MASK|>\x1b", "c░", "\x1b[3G"),
        ("abcdefgh", "日本", "日本", "\x1b[1A\x1b[9G"),  # it wraps
        ("a\n", "1\n2\n3\n4", "1\n2\n3", "\x1b[2A\x1b[1G"),  # it is taller than the screen
    ],
)
def test_the_cursor_returns_to_the_final_text(monkeypatch, capsys, final, draft, shown, back):
    monkeypatch.setenv("COLUMNS", "10")
    monkeypatch.setenv("LINES", "3")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    screen = Screen()
    screen.write(final)
    screen.draw(draft)
    screen.write("!")
    assert capsys.readouterr().out == f"{final}\x1b[J\x1b[2m{shown}\x1b[0m{back}\x1b[J!"
