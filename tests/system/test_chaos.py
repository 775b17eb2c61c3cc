from contextlib import suppress

import pytest

from tests.support.chaos.clients import KINDS
from tests.support.chaos.faults import FAULTS
from tests.support.chaos.hogs import HOGS
from tests.support.chaos.run import Chaos
from tests.support.cluster import wait_for
from tokenwire.bus import keys


@pytest.mark.process
def test_every_stream_is_whole_or_says_so_through_every_kind_of_fault(tmp_path, model_folder):
    chaos = Chaos(seed=1, clients=15)
    verdict = chaos.run(tmp_path, model_folder(), faults=len(FAULTS + HOGS), streams=30, moved=5)
    assert verdict.problems == []
    assert (set(chaos.faults), chaos.moved >= 5) == (set(FAULTS + HOGS), True)
    assert {each.kind for each in chaos.streams if each.done or each.completion} == set(KINDS)
    assert min(verdict.in_each_cell) >= 5
    assert chaos.hogs.answers.keys() == set(HOGS)
    assert chaos.hogs.answers["hoard"]["rate_limited"]


def test_after_the_retention_time_redis_holds_nothing_of_any_generation(cluster):
    worker, gateway = cluster.add_worker(), cluster.add_gateway(retention=2)
    endless, failing = cluster.script("a", endless=True), cluster.script(fault="raise")
    gateway.http.post("/v1/completions", json={"prompt": "Hi", "n": 3}).raise_for_status()
    with gateway.wire() as wire:
        for id, script in (("stopped", endless), ("abandoned", endless), ("failed", failing)):
            wire.send("generate", id=id, prompt=script.prompt, timeout=2.5)
        wire.send("stop", id="stopped")
        wire.until("done", 2)
    pool = (keys.WORKER, keys.WORKERS, keys.MEMBER, keys.LOAD, keys.LANES, keys.SWEEP)
    pool += (keys.CONTEXTS,)
    sums = (keys.METRICS, keys.TOTALS, keys.USAGE, keys.ROWS, keys.SPENT, keys.SHARE)
    sums += (keys.BYTES, keys.ITEMS)  # of usage and hints: see below
    lasting = (keys.CELERY + "_kombu.binding", keys.PREFIX, *pool, *sums)

    def others():
        return [key for key in cluster.redis.client.scan_iter() if not key.startswith(lasting)]

    with suppress(TimeoutError):
        wait_for(lambda: not others(), timeout=30)
    assert others() == []
    counted = cluster.redis.client.zrange
    wait_for(lambda: all("-." in item for item in counted(keys.ITEMS, 0, -1)))
    assert cluster.redis.client.pubsub_channels(keys.CHANNEL + "*") == []
    assert (cluster.info(worker).pages_used, cluster.info(worker).busy) == (0, 0)
    assert "@@" not in worker.output + gateway.output
