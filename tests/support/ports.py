"""Ports that stay free until a test's server has started, or has restarted."""

import os
from itertools import cycle

from tokenwire.errors import SetupError
from tokenwire.listening import listen

# Below the ports that the system hands out, and a range for each process that runs tests.
_FIRST = 20_000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw20").removeprefix("gw"))
_PORTS = range(_FIRST, _FIRST + 500)
_turns = cycle(_PORTS)


def free_port():
    for _, port in zip(_PORTS, _turns, strict=False):
        try:
            listen("127.0.0.1", port).close()
        except SetupError:
            continue
        return port
    raise OSError(f"every port in {_PORTS} is in use")
