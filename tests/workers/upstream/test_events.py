"""A server's events are the same however its answer is cut up on the way."""

import asyncio

import pytest

from tests.support.ports import free_port
from tokenwire_workers.upstream import http
from tokenwire_workers.upstream.http import EngineFailure, Http

ANSWER = ': ping\n\ndata: {"a": "é"}\r\n\r\ndata: {"b": [1, 2]}\n\ndata: [DONE]\n\n'.encode()


def events_of(answer, piece_bytes):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n{}")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        for start in range(0, len(answer), piece_bytes):
            await asyncio.sleep(0.001)  # or the pieces would be read together
            writer.write(answer[start : start + piece_bytes])
        writer.close()

    async def ask():
        async with await asyncio.start_server(serve, "127.0.0.1", port := free_port()):
            return [each async for each in Http(f"http://127.0.0.1:{port}", None).events("/", {})]

    return asyncio.run(ask())


@pytest.mark.parametrize("piece_bytes", [1, 7, len(ANSWER)])
def test_events_are_whole(piece_bytes):
    assert events_of(ANSWER, piece_bytes) == [{"a": "é"}, {"b": [1, 2]}]


def test_a_line_has_a_limit_and_a_stream_has_none(monkeypatch):
    monkeypatch.setattr(http, "_LONGEST_LINE", 100)
    assert len(events_of(ANSWER * 10, 50)) == 20
    with pytest.raises(EngineFailure, match="a line of over 100 bytes"):
        events_of(b"data: {" + b" " * 200 + b"}\n\n", 50)
