"""Ports that stay free until a test's server has started, or has restarted."""

from functools import cache
from itertools import cycle, islice

from tokenwire.errors import SetupError
from tokenwire.listening import listen

_RANGE = 500
_FIRST_PORTS = range(20_000, 32_000, _RANGE)  # below those that the system hands out
_held = []


@cache
def _own_ports():
    """A range that no other test process uses: its owner listens on the first port."""
    for first in _FIRST_PORTS:
        try:
            _held.append(listen("127.0.0.1", first))
        except SetupError:
            continue
        return cycle(range(first + 1, first + _RANGE))
    raise OSError("every range of ports is taken by another test process")


def free_port():
    for port in islice(_own_ports(), _RANGE):
        try:
            listen("127.0.0.1", port).close()
        except SetupError:
            continue
        return port
    raise OSError("every port of this process's range is in use")
