"""Speak the protocol with `websockets` alone: hang up in mid-reply, then resume."""

import json
import os
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from websockets.sync.client import ClientConnection, connect

URL = os.environ.get("TOKENWIRE_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("TOKENWIRE_API_KEY")
SOCKET_URL = URL.replace("http", "ws", 1) + "/v1/ws"
HEADERS = {"Authorization": f"Bearer {KEY}"} if KEY else {}


def events(socket: ClientConnection, **command: Any) -> Iterator[dict[str, Any]]:
    """Send a command, then print and yield the numbered events that follow."""
    socket.send(json.dumps(command))
    while True:
        frame = json.loads(socket.recv())
        if frame["type"] == "error" or "error" in frame:
            raise SystemExit(frame.get("error", frame)["message"])
        if "seq" in frame:
            print(frame.get("text", ""), end="", flush=True)
            yield frame
        if frame["type"] == "done":
            return


messages = [{"role": "user", "content": input("Ask: ")}]
with connect(SOCKET_URL, additional_headers=HEADERS) as socket:
    seen = list(islice(events(socket, type="generate", messages=messages, max_tokens=200), 6))

if (last := seen[-1])["type"] != "done":
    # The checksum lets the gateway refuse to go on from anything but the text that we have.
    crc = zlib.crc32("".join(event.get("text", "") for event in seen).encode())
    with connect(SOCKET_URL, additional_headers=HEADERS) as socket:
        *_, last = events(socket, type="attach", id=last["id"], after=last["seq"], crc=crc)
print(f"\n[{last['finish_reason']}]")
