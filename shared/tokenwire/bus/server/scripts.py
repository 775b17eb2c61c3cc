"""Puts a Lua script together with the libraries that it names, since Redis has no `require`.

    -- @include placement/slots, lifecycle/record

names `lib/slots.lua` in `placement` and so on; server/lib/redis.lua comes with every script. A
library offers what it defines without `local`. Any file can use the constants of keys.py,
messages.py and formats.py.
"""

import re
from bisect import bisect_right
from functools import cache
from importlib.resources import files

from pydantic_core import to_json

from tokenwire.bus import formats, keys, messages

_BASE = "server/lib/redis.lua"
_INCLUDE = re.compile(r"^-- @include (.+)", re.MULTILINE)
_OFFERED = re.compile(r"^(?:function )?(\w+)(?=\(| = )", re.MULTILINE)
_AS_TABLE = str.maketrans("[]", "{}")
_PLACE = re.compile(r"@?user_script:(\d+)")


class Script:
    """A script's text for one database, and where each of its lines came from."""

    def __init__(self, name: str, database: int) -> None:
        # Only new work is refused when Redis is out of memory. What has begun can always end.
        self.text = "#!lua\n" if name == "lifecycle/create" else "#!lua flags=allow-oom\n"
        self._starts: list[tuple[int, str]] = [(1, "(the loader)")]
        self._constants = vars(keys) | vars(messages) | vars(formats)
        self._constants["CHANNEL"] = keys.channels(database)
        for path in (_BASE, *libraries_of(f"{name}.lua")):
            # Each has a scope of its own, so only what is offered counts towards Lua's 200 locals.
            self._add(path, f"local {', '.join(offered_by(path))} do", "end")
        self._add(f"{name}.lua", "local answer = (function()", "end)()")
        self.text += "if at_exit then at_exit() end return answer"

    def locate(self, error: str) -> str:
        """An error from Redis, with each line number as a file and a line in it."""

        def place(match: re.Match[str]) -> str:
            line = int(match[1])
            start, path = self._starts[bisect_right(self._starts, line, key=lambda s: s[0]) - 1]
            return f"bus/{path}:{line - start + 1}"

        return _PLACE.sub(place, error)

    def _add(self, path: str, opening: str, closing: str) -> None:
        text = read(path)
        self.text += opening
        for name in sorted(set(re.findall(r"(?<!['\w])[A-Z][A-Z_]+\b", text))):
            if name in self._constants:
                value = to_json(self._constants[name]).decode()
                self.text += f" local {name} = {value.translate(_AS_TABLE)}"
        self.text += "\n"
        self._starts.append((self.text.count("\n") + 1, path))
        self.text += f"{text}{closing}\n"


@cache
def read(path: str) -> str:
    return (files("tokenwire.bus") / path).read_text()


def offered_by(path: str) -> list[str]:
    return _OFFERED.findall(read(path))


def included_by(path: str) -> list[str]:
    names = [name for line in _INCLUDE.findall(read(path)) for name in line.split(", ")]
    return [name.replace("/", "/lib/") + ".lua" for name in names]


def libraries_of(path: str) -> list[str]:
    """Each once, after those that it includes."""
    found = (each for own in included_by(path) for each in (*libraries_of(own), own))
    return list(dict.fromkeys(found))
