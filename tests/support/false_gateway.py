"""A WebSocket server that misbehaves in one way, in place of a gateway."""

import json
import threading
from contextlib import contextmanager, suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

ACCEPTED = {"type": "accepted", "seq": 0, "model": "m"}
ATTACHED = {"type": "attached", "state": "running", "last_seq": 0}
AUTHENTICATED = {"type": "authenticated", "expires_at": None}


def error(code):
    return {"type": "error", "code": code, "message": "again"}


# What every connection is sent before it is closed, and what a client must come to report.
LASTING_FAULTS = {
    "answers, then fails": ([ACCEPTED, ATTACHED, error("unavailable")], "unavailable: again"),
    "answers, then hangs up": ([ACCEPTED, ATTACHED], "unavailable: can't reach"),
    "lets in, then refuses": ([AUTHENTICATED, error("unauthorized")], "unauthorized: again"),
    "is something else": (["hello"], "is no gateway"),
}


@contextmanager
def false_gateway(frames):
    def answer(socket):
        with suppress(ConnectionClosed):
            socket.recv()
            for frame in frames:
                socket.send(frame if isinstance(frame, str) else json.dumps(frame))

    with serve(answer, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}"
