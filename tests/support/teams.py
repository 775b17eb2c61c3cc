"""A keys file, the credentials of its teams, and a server that takes what is posted to it."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.ports import free_port

SECRET = "whsec_" + base64.b64encode(b"the secret of the receiver").decode()


def using(credential):
    return {"Authorization": f"Bearer {credential}"}


def mint(gateway, key, subject, **options):
    answer = gateway.http.post(
        "/v1/tokens", json={"subject": subject, **options}, headers=using(key)
    )
    assert answer.status_code == 200, answer.text
    return answer.json()["token"]


def start(gateway, credential, prompt="Hi", **fields):
    """Start a generation that runs unwatched."""
    body = {"prompt": prompt, "max_tokens": 2, "background": True, **fields}
    return gateway.http.post("/v1/generations", json=body, headers=using(credential))


def complete(gateway, credential, prompt="Hi", subject=None, **fields):
    body = {"prompt": prompt, "max_tokens": 2, "ignore_eos": True, **fields}
    query = {} if subject is None else {"subject": subject}
    return gateway.http.post("/v1/completions", json=body, params=query, headers=using(credential))


def metric(gateway, series):
    found = re.search(
        rf"^tokenwire_{re.escape(series)} (\S+)$", gateway.http.get("/metrics").text, re.M
    )
    return found and float(found[1])


def log_lines(process, **wanted):
    """Those of a process's JSON lines that have these values."""
    lines = (json.loads(line) for line in process.output.split("\n")[:-1] if line.startswith("{"))
    return [line for line in lines if wanted.items() <= line.items()]


class Post(NamedTuple):
    path: str
    headers: dict
    body: bytes


class Receiver:
    """Listens on loopback once entered. `answer` gives a post's status, and may block."""

    def __init__(self, answer=lambda post: 200):
        self.posts, self.answer, self._port = [], answer, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def __enter__(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                post = Post(self.path, {k.lower(): v for k, v in self.headers.items()}, body)
                receiver.posts.append(post)
                self.send_response(receiver.answer(post))
                self.send_header("location", "/elsewhere")
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *arguments):  # a sender that has given up or was killed
                pass

        self._server = Server(("127.0.0.1", self._port), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
