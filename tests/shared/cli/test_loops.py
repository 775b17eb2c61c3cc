"""Neither a failed restart nor an odd reply ends a command's loop."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tokenwire.cli import child
from tokenwire.cli.load import Server, time_request


@pytest.mark.process
def test_a_child_that_cannot_be_started_is_tried_again(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(child, "_MAX_DELAY", 0)
    program, runs = tmp_path / "program", tmp_path / "runs"
    program.write_text(f"#!/bin/sh\necho >> {runs}\n")
    program.chmod(0o755)
    each = child.Child("it", [str(program)])
    for mode in (0o644, 0o755):
        each.process.wait(60)
        program.chmod(mode)
        each.restart_if_dead()
    each.process.wait(60)
    assert "can't restart it yet" in capsys.readouterr().err
    assert runs.read_text() == "\n\n"


@pytest.mark.parametrize(
    "chunk",
    [
        '{"choices": {"a": 1}}',
        "[" * 100_000,
        '{"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": "many"}}',
    ],
    ids=["choices", "deep", "usage"],
)
def test_bench_counts_an_odd_reply_as_an_error(chunk):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\ndata: {chunk}\n\n".encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        timing = time_request(Server(f"http://127.0.0.1:{server.server_port}", "m"), "/", {})
    assert timing.error and timing.tokens == 0
