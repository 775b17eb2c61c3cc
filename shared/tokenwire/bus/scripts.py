"""Loads the Lua scripts. Each gets its one JSON argument as `args`, and can call lua/lib."""

import re
from functools import cache
from importlib.resources import files

from tokenwire.bus import keys
from tokenwire.bus.messages import MAX_STRIKES, RESUMED_RANK

LEASE_MS = 2000  # how long a worker's claim lasts unless renewed
WATCH_MS = 1200  # how long a generation counts as watched unless renewed
RESEND_MS = 1000  # how long a task may be under way before it counts as swallowed
MODEL_MEMORY_MS = 60_000  # how long requests still queue for a model whose last worker left

# The upper bounds of the histograms of time to first token and of time between tokens.
BUCKETS_MS = (2, 5, 10, 20, 35, 50, 75, 100, 200, 500, 1000, 2000, 5000, 10_000, 30_000, 120_000)

# Only new work is refused when Redis is out of memory. What has begun can always end.
_NEEDS_MEMORY = {"create"}

# Redis has no `require`, so these go before every script. Each may use those before it.
_LIBRARY = ("counters", "storage", "accounts", "listing", "wire_format", "transitions", "admission")


@cache
def source(name: str, database: int = 0) -> str:
    names = {key: repr(value) for key, value in vars(keys).items() if re.fullmatch("[A-Z]+", key)}
    constants = names | {
        "CHANNEL": repr(keys.channels(database)),
        "MAX_STRIKES": MAX_STRIKES,
        "RESUMED_RANK": RESUMED_RANK,
        "LEASE_MS": LEASE_MS,
        "WATCH_MS": WATCH_MS,
        "RESEND_MS": RESEND_MS,
        "MODEL_MEMORY_MS": MODEL_MEMORY_MS,
        "BUCKETS_MS": f"{{{', '.join(map(str, BUCKETS_MS))}}}",
    }
    folder = files(__package__) / "lua"
    return "\n".join(
        [
            "#!lua" if name in _NEEDS_MEMORY else "#!lua flags=allow-oom",
            *(f"local {constant} = {value}" for constant, value in constants.items()),
            "local args = cjson.decode(ARGV[1])",
            *((folder / "lib" / f"{part}.lua").read_text() for part in _LIBRARY),
            "return counted(function()",
            (folder / f"{name}.lua").read_text(),
            "end)",
        ]
    )
