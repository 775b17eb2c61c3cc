"""A TCP proxy on loopback that can be slow, hold its traffic, or lead somewhere else."""

import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

from tests.support.ports import free_port


class Proxy:
    """New connections go to the port `target`. Each direction takes `delay` seconds."""

    def __init__(self, target, delay=0):
        self.target, self.delay, self.port = target, delay, free_port()
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", self.port))
        _spawn(self._accept)

    def hold(self):
        self._flowing.clear()

    def release(self):
        self._flowing.set()

    def drop(self):
        """Break the open connections. What was held is lost."""
        while self._sockets:
            _shut(self._sockets.pop())

    def kill(self):
        _shut(self._listener)
        self._listener.close()
        self.drop()
        self.release()

    def _accept(self):
        with suppress(OSError):
            while True:
                _spawn(self._serve, self._listener.accept()[0])

    def _serve(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.target)) as far:
            self._sockets += (near, far)
            for thread in [_spawn(self._carry, near, far), _spawn(self._carry, far, near)]:
                thread.join()

    def _carry(self, source, sink):
        chunks = SimpleQueue()
        sender = _spawn(self._send, chunks, sink)
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                chunks.put((time.monotonic() + self.delay, data))
        chunks.put(None)
        sender.join()

    def _send(self, chunks, sink):
        with suppress(OSError):
            for due, data in iter(chunks.get, None):
                time.sleep(max(0, due - time.monotonic()))
                self._flowing.wait()
                sink.sendall(data)
        _shut(sink)


class Forwarder(Proxy):
    """A load balancer: a connection goes to the first of the ports `targets()` that listens."""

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


def _spawn(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _shut(line):
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
