"""A TCP forwarder on loopback: a load balancer in front of gateways, or a line to cut."""

import socket
import threading
from contextlib import suppress

from tests.support.ports import free_port


class Forwarder:
    """Passes each connection to the first of `targets()`, a list of ports, that accepts it."""

    def __init__(self, targets):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._targets = targets
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._sockets = set()
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self):
        """Let nothing through and close nothing, as a network that loses every packet does."""
        self._flowing.clear()

    def release(self):
        self._flowing.set()

    def drop_connections(self):
        for each in list(self._sockets):
            _shut(each)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client:
            for port in self._targets():
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                    self._sockets |= {client, server}
                    back = threading.Thread(target=self._copy, args=[server, client], daemon=True)
                    back.start()
                    self._copy(client, server)
                    back.join()
                    self._sockets -= {client, server}
                    return

    def _copy(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                self._flowing.wait()
                sink.sendall(data)
        self._flowing.wait()
        _shut(source)
        _shut(sink)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _shut(self._listener)
        self._listener.close()
        self.release()
        self.drop_connections()


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
