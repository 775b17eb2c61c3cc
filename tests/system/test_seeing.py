"""A reply about an image keeps the guarantees of any other."""

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.pictures_sent import image_part, picture
from tests.support.vision import save_seeing_model
from tests.support.wire import ids_of
from tokenwire.bus import keys


def asking(seed):
    content = [image_part(picture(seed=seed)), {"type": "text", "text": "What is this?"}]
    return {
        "messages": [{"role": "user", "content": content}],
        "temperature": 0,
        "ignore_eos": True,
    }


@pytest.mark.process
def test_it_outlives_its_worker_is_continued_and_leaves_no_byte(tmp_path):
    with Cluster(tmp_path, save_seeing_model(tmp_path / "model", "qwen3_vl")) as cluster:
        gateway, first = cluster.add_gateway(), cluster.add_worker(step_seconds=0.1)
        with gateway.wire() as wire:
            wire.send("generate", **asking(0), max_tokens=24)
            moved = wire.until("token", 3)
            first.kill()
            second = cluster.add_worker()
            moved += wire.until("done")
            assert gateway.generation(moved[-1]["id"])["worker"] == second.name

            whole = wire.generate(**asking(0), max_tokens=30)
            assert ids_of(moved) == ids_of(whole)[:24]
            origin = {"continue_from": {"id": moved[-1]["id"]}, "max_tokens": 6}
            continued = wire.generate(**asking(0), **origin)
            assert ids_of(continued) == ids_of(whole)
            other = wire.generate(**asking(1), **origin)
            assert "another prompt" in other[-1]["error"]["message"]

        stored = cluster.redis.client.keys
        assert len(stored(keys.IMAGE + "*")) == 2
        for frames in (moved, whole, continued, other):
            assert gateway.http.delete(f"/v1/generations/{frames[-1]['id']}").is_success
        wait_for(lambda: not stored(keys.IMAGE + "*"), timeout=5)
