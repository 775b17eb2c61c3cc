"""Only binary files have room beyond a request's text."""

import pytest

from tokenwire import limits
from tokenwire.errors import TokenwireError
from tokenwire_gateway.web.sizes import check_size

DATA = "A" * limits.MESSAGE_BYTES


def check(part):
    check_size({"messages": [{"content": [part]}]}, len(DATA) + 200)


def test_a_binary_file_has_room_of_its_own():
    check({"image_url": {"url": f"data:application/octet-stream;base64,{DATA}"}})
    check({"source": {"type": "base64", "media_type": "image/png", "data": DATA}})
    check({"file": {"filename": "a.pdf", "file_data": DATA}})
    check({"input_audio": {"format": "wav", "data": DATA}})
    check({"output": {"content": [{"mimeType": "image/png", "data": DATA}]}})


def test_a_file_that_is_read_as_text_has_none():
    for part in (
        {"file": {"filename": "a.txt", "file_data": DATA}},
        {"file_data": f"data:application/json;base64,{DATA}"},
        {"mediaType": "text/csv", "url": f"data:application/octet-stream;base64,{DATA}"},
        {"source": {"type": "base64", "media_type": "text/plain", "data": DATA}},
        {"source": {"type": "text", "data": DATA}},
        {"output": {"data": DATA}},
    ):
        with pytest.raises(TokenwireError, match="at most"):
            check(part)
