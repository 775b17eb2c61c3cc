"""Images' way into Redis and out of it. No worker comes, so a model is taken to read them."""

import hashlib

import pytest

from tests.support.cluster import Cluster
from tests.support.conversations import said
from tests.support.pictures_sent import blank_png, data_url, image_part, picture
from tokenwire import limits
from tokenwire.bus import keys

PNG = picture()


@pytest.fixture(scope="module")
def _standing_pool(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("images"), None) as pool:
        pool.gateway = pool.add_gateway(expected_models="sees")
        yield pool


@pytest.fixture
def pool(_standing_pool):
    yield _standing_pool
    for each in _standing_pool.gateway.http.get("/v1/generations").json()["data"]:
        _standing_pool.gateway.http.delete(f"/v1/generations/{each['id']}")
    assert not _standing_pool.redis.client.keys("*image*")
    assert "Traceback" not in _standing_pool.gateway.output


def copies(pool, data):
    """How often Redis holds a piece of the file, as it is or as base64."""
    client = pool.redis.client
    client.config_set("rdbcompression", "no")
    everything = b"".join(client.dump(key) or b"" for key in client.scan_iter())
    return everything.count(data[99:150]) + everything.count(data_url(data)[154:222].encode())


def start(pool, *parts, **fields):
    body = {"messages": [said("user", list(parts))], "background": True, **fields}
    return pool.gateway.http.post("/v1/generations", json=body)


def respond(pool, input, **fields):
    body = {"input": input, "background": True, **fields}
    answer = pool.gateway.http.post("/v1/responses", json=body)
    assert answer.status_code == 200, answer.text
    id = answer.json()["id"]
    pool.gateway.http.post(f"/v1/responses/{id}/cancel")
    return id


def test_a_picture_is_kept_once_and_goes_with_the_last_that_names_it(pool):
    for id in ("a", "b"):
        assert start(pool, image_part(PNG), image_part(PNG), id=id).is_success
    assert start(pool, image_part(PNG), image_part(PNG), id="a").is_success
    assert start(pool, image_part(PNG), image_part(picture(seed=1)), id="a").status_code == 409
    for id in ("a", "b"):
        assert copies(pool, PNG) == 1
        pool.gateway.http.delete(f"/v1/generations/{id}")
    assert copies(pool, PNG) == 0


def test_a_chain_of_stored_responses_keeps_its_picture(pool):
    seen = [said("user", [{"type": "input_image", "image_url": data_url(PNG)}])]
    id = respond(pool, seen)
    for _ in range(2):
        before, id = id, respond(pool, "More", previous_response_id=id)
        pool.gateway.http.delete(f"/v1/responses/{before}")
        assert copies(pool, PNG) == 1
    (part,) = pool.request(id)["messages"][0]["content"]
    assert part == {"type": "stored_image", "digest": hashlib.sha256(PNG).hexdigest()}
    assert "can't read a part of type 'stored_image'" in start(pool, part).text
    pool.gateway.http.delete(f"/v1/responses/{id}")
    assert copies(pool, PNG) == 0


def test_images_have_room_beside_the_rest_of_a_request(pool):
    large = [image_part(picture(size=(1600, 1600), seed=n, compress_level=0)) for n in range(3)]
    assert start(pool, *large).is_success
    with pool.gateway.wire() as wire:
        wire.send("generate", messages=[said("user", large)])
        assert wire.receive()["type"] == "accepted"
    words = "a" * limits.MESSAGE_BYTES
    for parts in (
        [*large, large[0]],
        [large[0], {"type": "text", "text": words}],
        [{"type": "file", "file": {"file_data": f"data:text/plain,{words}"}}],
    ):
        assert start(pool, *parts).status_code == 413


def test_a_bad_picture_is_refused_by_its_place_and_leaves_no_trace(pool):
    for data in (PNG[:-99], b"only text", blank_png(12_000, 12_000)):
        error = start(pool, image_part(PNG), image_part(data)).json()["error"]
        assert (error["code"], error["param"]) == ("invalid_request", "messages.0.content.1")
    block = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    body = {"messages": [said("user", [block])], "max_tokens": 1}
    message = pool.gateway.http.post("/v1/messages", json=body).json()["error"]["message"]
    assert message.startswith("Could not process image: messages.0.content.0: ")  # for Claude Code
    assert not pool.redis.client.keys(keys.IMAGE + "*")
    assert "Warning" not in pool.gateway.output
