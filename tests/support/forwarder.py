"""A load balancer on loopback."""

import socket

from tests.support.proxy import Proxy


class Forwarder(Proxy):
    """Passes each connection to the first of `targets()`, a list of ports, that listens."""

    def __init__(self, targets):
        self._targets = targets
        super().__init__(None)
        self.url = f"http://127.0.0.1:{self.port}"

    def _serve(self, near):
        self.target = next(filter(_listens, self._targets()), self.target)
        super()._serve(near)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
