"""Loads the Lua scripts. Each gets its one JSON argument as `args`, and can call lua/lib."""

import re
from functools import cache
from importlib.resources import files

from tokenwire import limits
from tokenwire.bus import keys
from tokenwire.bus.messages import MAX_STRIKES, RANKS, RESUMED_RANK

LEASE_MS = 2000  # how long a worker's claim lasts unless renewed
WATCH_MS = 1200  # how long a generation counts as watched unless renewed
MODEL_MEMORY_MS = 60_000  # how long requests still queue for a model whose last worker left
LARGE_BYTES = 2**18  # larger calls and answers go one at a time, to spare Redis's buffers

# The upper bounds of the histograms of time to first token and of time between tokens.
BUCKETS_MS = (2, 5, 10, 20, 35, 50, 75, 100, 200, 500, 1000, 2000, 5000, 10_000, 30_000, 120_000)

# Only new work is refused when Redis is out of memory. What has begun can always end.
_NEEDS_MEMORY = {"create"}

# Redis has no `require`, so these go before every script. Each may use those before it.
_LIBRARY = (
    "counters",
    "storage",
    "footprint",
    "conversations",
    "accounts",
    "listing",
    "wire_format",
    "shares",
    "slots",
    "transitions",
)
_ONLY_FOR = {
    "create": ("admission", "placement"),
    "watch": ("admission", "placement"),
    "place": ("placement",),
    "heartbeat": ("placement",),
    "sweep": ("placement", "giving_way"),
}


@cache
def source(name: str, database: int = 0) -> str:
    names = {key: repr(value) for key, value in vars(keys).items() if re.fullmatch("[A-Z]+", key)}
    constants = names | {
        "CHANNEL": repr(keys.channels(database)),
        "MAX_STRIKES": MAX_STRIKES,
        "RESUMED_RANK": RESUMED_RANK,
        "NORMAL_RANK": RANKS["normal"],
        "LEASE_MS": LEASE_MS,
        "LARGE_BYTES": LARGE_BYTES,
        "WATCH_MS": WATCH_MS,
        "MODEL_MEMORY_MS": MODEL_MEMORY_MS,
        "LONGEST_MS": repr(str(limits.TIMEOUT_SECONDS * 1000)),  # text, as Redis takes it
    }
    folder, parts = files(__package__) / "lua", (*_LIBRARY, *_ONLY_FOR.get(name, ()))
    text = "\n".join(
        [
            "#!lua" if name in _NEEDS_MEMORY else "#!lua flags=allow-oom",
            f"local BUCKETS_MS = {{{', '.join(map(str, BUCKETS_MS))}}}",
            "local args = cjson.decode(ARGV[1])",
            *((folder / "lib" / f"{part}.lua").read_text() for part in parts),
            "return counted(function()",
            (folder / f"{name}.lua").read_text(),
            "end)",
        ]
    )
    # Written in place, since Lua allows only 200 locals.
    return re.sub(r"(?<!['\w])[A-Z_]+\b", lambda word: str(constants.get(word[0], word[0])), text)
