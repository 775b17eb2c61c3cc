import base64

import pytest

from tests.support.commands import tokenwire
from tests.support.pictures_sent import picture
from tokenwire.client.images import with_images

URL = "data:image/*;base64," + base64.b64encode(b"file").decode()
IMAGE, TEXT = {"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "What?"}


def test_a_picture_is_a_path_or_bytes(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"file")
    asked = [{"role": "user", "content": "What?"}]
    for request in (
        {"prompt": "What?", "images": [path]},
        {"prompt": "What?", "images": str(path)},
        {"messages": asked, "images": [b"file"]},
        {"messages": [{"role": "user", "content": [path, "What?"]}]},
        {"messages": [{"role": "user", "content": (b"file", TEXT)}]},
    ):
        assert with_images(request) == {"messages": [{"role": "user", "content": [IMAGE, TEXT]}]}
    assert asked == [{"role": "user", "content": "What?"}]


def test_a_string_in_a_message_reads_no_file(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"file")
    (message,) = with_images({"messages": [{"role": "user", "content": [str(path)]}]})["messages"]
    assert message["content"] == [{"type": "text", "text": str(path)}]
    with pytest.raises(ValueError, match="images: need messages"):
        with_images({"prompt": [1, 2], "images": [path]})


def test_the_command_sends_a_picture_that_a_gateway_reads(system, tmp_path):
    (path := tmp_path / "a.png").write_bytes(picture())
    ran = tokenwire("generate", "What?", "--image", path, url=system.gateway.url)
    assert ran.code == 1 and "content.0: tiny does not support image input" in ran.err
    assert "--raw" in tokenwire("generate", "What?", "--image", path, "--raw").err
