"""A bare WebSocket client, which shows every frame as the gateway sent it."""

import json
import socket

from websockets.sync.client import connect


class Wire:
    def __init__(self, url, **options):
        self._context = connect(url, **{"max_queue": None, "proxy": None} | options)
        self.socket = self._context.__enter__()

    def send(self, type, **fields):
        self.socket.send(json.dumps({"type": type, **fields}))

    def receive(self, timeout=60):
        return json.loads(self.socket.recv(timeout))

    def until(self, type, count=1):
        """Every frame up to the `count`th of a type, without the advisory `queued` ones."""
        frames = []
        while count:
            frame = self.receive()
            assert frame["type"] not in {"error", "done"} - {type} or type != "token", frame
            assert frame["type"] != "error" or type == "error", frame
            if frame["type"] != "queued" or type == "queued":
                frames.append(frame)
            count -= frame["type"] == type
        return frames

    def generate(self, **fields):
        self.send("generate", **fields)
        return self.until("done")

    def cut(self):
        """Drop the connection with no closing handshake."""
        self.socket.socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._context.__exit__(None, None, None)


def text_of(frames):
    return "".join(frame.get("text", "") for frame in frames if "seq" in frame)


def ids_of(frames):
    return [frame["token_id"] for frame in frames if frame["type"] == "token"]


def seqs_of(frames):
    return [frame["seq"] for frame in frames if "seq" in frame]
