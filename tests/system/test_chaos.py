from tests.support.chaos import FAULTS, REDIS_OPTIONS, Chaos
from tests.support.cluster import Cluster, wait_for
from tokenwire.bus import keys


def test_every_stream_comes_whole_through_every_kind_of_fault(tmp_path, model_folder):
    with Cluster(tmp_path, model_folder(), *REDIS_OPTIONS) as cluster:
        chaos = Chaos(cluster, seed=1, clients=12).run(faults=len(FAULTS), streams=30, moved=5)
        assert chaos.problems == []
        assert (set(chaos.faults), chaos.moved >= 5) == (set(FAULTS), True)
        cluster.wait_until_idle()


def test_after_the_retention_time_redis_holds_nothing_of_any_generation(cluster):
    worker, gateway = cluster.add_worker(), cluster.add_gateway(retention=0.3)
    endless, failing = cluster.script("a", endless=True), cluster.script(fault="raise")
    gateway.http.post("/v1/completions", json={"prompt": "Hi", "n": 3}).raise_for_status()
    with gateway.wire() as wire:
        for id, script in (("stopped", endless), ("abandoned", endless), ("failed", failing)):
            wire.send("generate", id=id, prompt=script.prompt, timeout=2.5)
        wire.send("stop", id="stopped")
        wire.until("done", 2)
    lasting = (keys.CELERY + "_kombu.binding", keys.WORKER, keys.WORKERS, keys.SWEEP, keys.METRICS)
    wait_for(lambda: all(key.startswith(lasting) for key in cluster.redis.client.scan_iter()))
    assert cluster.redis.client.pubsub_channels(keys.CHANNEL + "*") == []
    assert (cluster.info(worker).pages_used, cluster.info(worker).busy) == (0, 0)
    assert "@@" not in worker.output + gateway.output
